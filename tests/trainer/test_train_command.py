"""`hashbag train` as a user meets it: results, output streams and exit codes."""

import json
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

from hashbag.cli import app
from hashbag.trainer.settings import TableOptimizer
from tests.trainer.criteo_rows import HEADER, as_text, make_rows, write

ROWS = make_rows(400)


@pytest.fixture(autouse=True)
def _restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def clicks(tmp_path):
    return write(tmp_path / "clicks.tsv", as_text(ROWS))


def train(*arguments):
    # One thread keeps these tiny models quick on a busy machine.
    return CliRunner().invoke(app, ["train", "--threads", "1", *map(str, arguments)], catch_exceptions=False)


def report(*arguments):
    result = train("--json", *arguments)
    assert result.exit_code == 0, result.output
    fields = json.loads(result.stdout.splitlines()[-1])
    assert fields.pop("samples_per_s") > 0
    return fields


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True)


def test_without_a_file_it_learns_synthetic_clicks_and_says_so():
    result = python("-m", "hashbag", "train", "--json", "--samples", "12000", "--threads", "1")
    fields = json.loads(result.stdout)
    assert fields["synthetic"] is True
    assert fields["train_samples"] + fields["eval_samples"] == 12_000
    assert fields["auc"] > 0.65
    alone = {"ranks": 1, "memory_ranks": 0, "bytes_sent": 0, "shard_balance": 1, "wait_seconds": 0}
    assert {key: fields[key] for key in alone} == alone
    assert "synthetic" in result.stderr
    assert "100%" in result.stderr


def test_importing_hashbag_loads_nothing_that_only_the_command_needs():
    code = "import sys, hashbag.models; print({'typer', 'rich', 'pyarrow'} & set(sys.modules))"
    assert python("-c", code).stdout == "set()\n"


@pytest.mark.parametrize("optimizer", [choice.value for choice in TableOptimizer])
def test_each_optimizer_finds_a_signal_that_only_the_tokens_carry(tmp_path, optimizer):
    rows = make_rows(2000)
    training = write(tmp_path / "train.tsv", as_text(rows))
    test = write(tmp_path / "test.tsv", as_text(make_rows(300, seed=1)))
    fields = report(training, "--eval", test, "--optimizer", optimizer, "--epochs", 2, "--batch-size", 32)
    assert (fields["train_samples"], fields["eval_samples"], fields["synthetic"]) == (2000, 300, False)
    assert fields["rows"] == len({pair for row in rows for pair in enumerate(row[14:])})
    assert fields["auc"] > 0.8  # The labels' noise caps it near 0.9.


def test_the_result_depends_on_the_seed_and_not_on_how_the_rows_were_saved(tmp_path, clicks):
    first = write(tmp_path / "first.csv", as_text([HEADER, *ROWS[:150], []], ",", "\r\n"))
    second = write(tmp_path / "second.tsv", as_text(ROWS[150:]))
    expected = report(clicks, "--seed", 3)
    assert report(first, second, "--seed", 3) == expected
    other = report(clicks, "--seed", 4)
    assert other["log_loss"] != expected["log_loss"]
    assert other["rows"] == expected["rows"]


def test_scores_that_are_undefined_are_null(tmp_path, clicks):
    fields = report(clicks, "--eval-fraction", 0)
    assert (fields["train_samples"], fields["auc"], fields["log_loss"]) == (400, None, None)
    negatives = write(tmp_path / "negatives.tsv", as_text([row for row in ROWS if row[0] == "0"]))
    fields = report(clicks, "--eval", negatives)
    assert fields["auc"] is None
    assert fields["log_loss"] > 0
    assert "only one class" in train(clicks, "--eval", negatives).stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["[red]absent.tsv"], "[red]absent.tsv: No such file"),
        (["."], "not a regular file"),
        (["clicks.tsv", "--eval", "absent.tsv"], "absent.tsv: No such file"),
        (["bad.tsv"], "bad.tsv, line 401: the label (column 1) is '[/b]'"),
        (["clicks.tsv", "--eval", "clicks.tsv", "--eval-fraction", "0.1"], "not both"),
        (["clicks.tsv", "--samples", "10"], "cannot be given with files"),
        (["--eval-fraction", "20"], "below 1"),
        (["--dense-lr", "nan"], "not a finite rate"),
        (["--epochs", "0"], "--epochs"),
        (["--ranks", "0"], "--ranks"),
        (["--memory-ranks", "-1"], "--memory-ranks"),
        (["absent.tsv", "--ranks", "4"], "absent.tsv: No such file"),
        (["--samples", "1", "--eval-fraction", "0.999"], "none to train on"),
        (["clicks.tsv", "--dense-lr", "1e30"], "lower the learning rates"),
    ],
)
def test_a_mistake_exits_2_with_one_message(tmp_path, clicks, monkeypatch, arguments, message):
    write(tmp_path / "bad.tsv", as_text([*ROWS, ["[/b]", *ROWS[0][1:]]]))
    monkeypatch.chdir(clicks.parent)
    result = train(*arguments)
    assert result.exit_code == 2
    assert message in result.output
    assert result.output.count("Error") == 1


def test_a_failed_allocation_in_torch_is_one_message(monkeypatch):
    monkeypatch.setattr("hashbag.trainer.run.run", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    result = train()
    assert result.exit_code == 1
    assert "Error: out of memory" in result.output


def test_defaults_reach_the_target_auc_on_real_criteo_rows(real_data):
    fields = report(real_data / "criteo-kaggle-10k.tsv")
    assert fields["train_samples"] + fields["eval_samples"] == 10_000
    assert fields["auc"] >= 0.70
