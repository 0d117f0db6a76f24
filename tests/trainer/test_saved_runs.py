"""`hashbag train --out`, and `inspect` and `export` on what it wrote."""

import json
import shutil

import pyarrow.parquet as pq
import pytest
import torch
from typer.testing import CliRunner

import hashbag as hb
from hashbag.cli import app
from hashbag.models import DLRM
from tests.support import one_table
from tests.trainer.criteo_rows import as_text, make_rows, write

ROWS = make_rows(200)


def hashbag(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def answer(*arguments):
    result = hashbag(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout.splitlines()[-1])


def refusal(*arguments):
    result = hashbag(*arguments)
    assert result.exit_code == 2
    return result.output


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    clicks = write(folder / "clicks.tsv", as_text(ROWS))
    return clicks, folder / "out", answer("train", clicks, "--out", folder / "out", "--checkpoint-every", 3)


def test_the_last_checkpoint_is_whole_and_loads_into_the_model(trained):
    _, out, report = trained
    contents = answer("inspect", out)
    assert sum(table["rows"] for table in contents["tables"]) == report["rows"]
    assert ([link["kind"] for link in contents["chain"]], contents["verified"]) == (["full"], True)
    configs = [hb.EmbeddingBagConfig(name=f"C{i + 1}", embedding_dim=16) for i in range(26)]
    extra = hb.load(out, DLRM(hb.EmbeddingBagCollection(configs), 13))
    assert (extra["samples"], extra["finished"]) == (report["train_samples"], True)


def test_a_run_that_fails_leaves_its_last_periodic_checkpoint(trained, tmp_path):
    options = ("--checkpoint-every", 1, "--batch-size", 4, "--max-rows", 14)
    assert "raise --max-rows" in refusal("train", trained[0], "--out", tmp_path, *options)
    contents = answer("inspect", tmp_path)
    steps = contents["extra"]["steps"]
    assert [link["kind"] for link in contents["chain"]] == ["full"] + ["incremental"] * (steps - 1)
    assert (steps > 1, contents["extra"]["finished"]) == (True, False)


def test_table_options_reach_the_tables(trained, tmp_path):
    options = ("--dtype", "bf16", "--admit-after", 2, "--max-rows", 3, "--evict", "lfu", "--ttl-steps", 50)
    assert 0 < answer("train", trained[0], "--out", tmp_path, *options)["rows"] <= 3 * 26
    shown = hashbag("inspect", tmp_path).stdout
    assert all(
        word in shown for word in ("bf16", "max_rows=3 admit_after=2 evict=lfu ttl_steps=50", "matches")
    )


def test_an_earlier_checkpoint_is_replaced_only_on_request(trained, tmp_path):
    clicks, out, _ = trained
    shutil.copytree(out, tmp_path / "out")
    assert "--overwrite" in refusal("train", clicks, "--out", tmp_path / "out")
    answer("train", clicks, "--out", tmp_path / "out", "--overwrite", "--dim", 4)
    assert answer("inspect", tmp_path / "out")["tables"][0]["config"]["embedding_dim"] == 4


def test_mistakes_are_refused_before_training(trained, tmp_path):
    clicks, out, _ = trained
    (tmp_path / "manifest.json").write_text("{}")
    assert "Epoch" not in refusal("train", clicks, "--out", tmp_path, "--overwrite")
    assert "not a folder" in refusal("train", clicks, "--out", clicks / "below")
    assert "need --out" in refusal("train", clicks, "--checkpoint-every", 5)
    assert "needs --max-rows" in refusal("train", clicks, "--evict", "lru")
    assert "name one file" in refusal("export", out)
    assert "part of the checkpoint" in refusal("export", out, next(out.glob("*.json")))


def test_export_writes_serving_files_and_parquet(trained, tmp_path):
    _, out, report = trained
    table = hb.load_tables(out).tables.table("C1")
    assert answer("export", out, tmp_path / "t.hb", "--dtype", "int8")["rows"] == report["rows"]
    served = hb.open(tmp_path / "t.hb")["tables"].table("C1")
    torch.testing.assert_close(served.read(table.ids()), table.read(table.ids()), rtol=0, atol=2e-3)
    assert hashbag("export", out, "--out", tmp_path / "t.parquet").exit_code == 0
    assert pq.read_metadata(tmp_path / "t.parquet").num_rows == report["rows"]


@pytest.mark.parametrize(
    "command", [["inspect"], ["export", "--out", "unwritten.hb"]], ids=lambda words: words[0]
)
def test_a_damaged_or_missing_checkpoint_is_named(trained, tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert str(tmp_path) in refusal(*command, tmp_path)
    shutil.copytree(trained[1], tmp_path / "out")
    part = min((tmp_path / "out").glob("*.safetensors"), key=lambda path: path.stat().st_size)
    content = part.read_bytes()
    part.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    assert part.name in refusal(*command, tmp_path / "out")


def test_names_and_extras_stay_text(tmp_path):
    hb.save(tmp_path, one_table(name="[red]x\x1b[2J"), None, extra={1: torch.ones(2), "best": float("inf")})
    assert "[red]x\\x1b[2J" in hashbag("inspect", tmp_path).stdout
    assert answer("inspect", tmp_path)["extra"] == {"1": "tensor([1., 1.])", "best": "inf"}
