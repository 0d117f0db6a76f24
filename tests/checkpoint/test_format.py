"""The documented format, the checkpoint of version 1 that must always load, and what needs no model."""

import json
import zlib
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import hashbag as hb
from tests.checkpoint.support import Run, chain, parts_in, read_manifest
from tests.support import EXTREME_IDS, assert_same, batch, ids, one_table, random_batch, snapshot, two_tables

VERSION_1 = Path(__file__).parent / "version-1"


def test_plain_safetensors_and_json_give_the_rows_and_state(tmp_path):
    run = chain(tmp_path)
    contents = read_manifest(tmp_path)
    for part in parts_in(contents):
        assert zlib.crc32((tmp_path / part["file"]).read_bytes()) == part["crc32"]
    for table, state in zip(contents["tables"], run.sparse.state_dict()["state"].values(), strict=True):
        rows = {}
        for layer in table["layers"]:
            for part in layer["erased"]:
                for row_id in load_file(tmp_path / part["file"])["erased"].tolist():
                    del rows[row_id]
            for part in layer["rows"]:
                columns = load_file(tmp_path / part["file"])
                joined = torch.cat([columns["weights"].float(), columns["state.0"]], 1)
                rows.update(zip(columns["ids"].tolist(), joined, strict=True))
        assert sorted(rows) == state["ids"].tolist()
        expected = [run.table(table["name"]).read(state["ids"]), state["exp_avg"], state["exp_avg_sq"]]
        assert_same(torch.stack([rows[row_id] for row_id in sorted(rows)]), torch.cat(expected, 1))
    dense = load_file(tmp_path / contents["dense_parts"][0]["part"]["file"])
    assert_same(dense["model['head.weight']"], run.model.head.weight.detach())


def version_1_model(seed):
    configs = [
        hb.EmbeddingBagConfig(name="a", embedding_dim=2, weight_init_min=0, weight_init_max=0),
        hb.EmbeddingBagConfig(
            name="b", embedding_dim=1, dtype=torch.bfloat16, admit_after=2, max_rows=2, evict="lru"
        ),
    ]
    model = torch.nn.ModuleDict({"tables": hb.EmbeddingBagCollection(configs, seed=seed)})
    model.scale = torch.nn.Parameter(torch.tensor([1.0, 2.0]))
    return model, [hb.optim.Adagrad(model, lr=0.5), torch.optim.SGD([model.scale], lr=0.25, momentum=0.5)]


def step(model, optimizers, **features):
    (model.tables(batch(**features)).values().sum() * 2 + model.scale.sum()).backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def make_version_1(path):
    """How the kept checkpoint was made. It is never made again."""
    model, optimizers = version_1_model(7)
    step(model, optimizers, a=[[*EXTREME_IDS, 5]], b=[[1, 1, 2, 2]])
    hb.save(path, model, optimizers)
    model.tables.table("a").erase([5])
    model.tables.table("a").write([0], [[3.0, 4.0]])
    model.tables.table("b").write([1, 2], [[1.5], [-2.0]])
    step(model, optimizers, a=[[6]], b=[[1, 3]])
    model.tables.table("b").write([1], [[0.25]])
    hb.save(path, model, optimizers, incremental=True, extra={"at": (2, 2**70), 1: torch.tensor([0.5])})


def test_the_kept_checkpoint_of_version_1_loads():
    model, optimizers = version_1_model(0)
    assert_same(hb.load(VERSION_1, model, optimizers), {"at": (2, 2**70), 1: torch.tensor([0.5])})
    a, b = model.tables.table("a"), model.tables.table("b")
    assert a.ids().tolist() == sorted([*EXTREME_IDS, 6])
    assert a.read(a.ids()).tolist() == [[3, 4] if row_id == 0 else [-0.5, -0.5] for row_id in a.ids()]
    assert b.read([1, 2]).tolist() == [[0.25], [-2]]
    assert model.scale.tolist() == [0.375, 1.375]
    assert optimizers[1].state[model.scale]["momentum_buffer"].tolist() == [1.5, 1.5]
    state = optimizers[0].state_dict()["state"][0]
    assert (state["step"], state["sum"].unique().tolist()) == (2, [4])
    step(model, optimizers, a=[[]], b=[[3, 4]])  # 3 was seen once before, and 2 has waited longest
    assert b.ids().tolist() == [1, 3]


def test_inspect_describes_a_checkpoint():
    report = hb.inspect(VERSION_1)
    assert report.pop("extra")["at"] == (2, 2**70)
    report = json.loads(json.dumps(report))
    assert (report["version"], report["optimizers"]) == (1, ["SGD"])
    assert report["bytes"] == sum(file.stat().st_size for file in VERSION_1.glob("*.safetensors"))
    assert report["bytes"] == report["dense_bytes"] + sum(table["bytes"] for table in report["tables"])
    assert [(link["kind"], link["rows"], link["deletions"]) for link in report["chain"]] == [
        ("full", 8, 0),
        ("incremental", 4, 1),
    ]
    b = report["tables"][1]
    assert (b["name"], b["module"], b["rows"], b["seed"], b["admission_counts"]) == ("b", "tables", 2, 7, 1)
    assert (b["config"]["dtype"], b["config"]["evict"]) == ("bf16", "lru")
    assert [(o["kind"], o["step"], o["group"]["lr"]) for o in b["optimizers"]] == [("Adagrad", 2, 0.5)]


def test_only_verifying_finds_a_flipped_bit(tmp_path):
    Run().train(0).save(tmp_path)
    part = tmp_path / parts_in(read_manifest(tmp_path))[0]["file"]
    part.write_bytes(part.read_bytes().replace(b"ids", b"idr"))
    assert not hb.inspect(tmp_path, verify=False)["verified"]
    with pytest.raises(hb.CheckpointError, match="checksum"):
        hb.inspect(tmp_path)


def test_load_tables_rebuilds_the_collections_under_their_names(tmp_path):
    sequences = hb.EmbeddingCollection([hb.EmbeddingConfig(name="s", embedding_dim=2)], need_indices=True)
    bags = one_table(is_weighted=True, pooling="mean", feature_names=["x", "y"], seed=4, dtype=torch.float16)
    model = torch.nn.ModuleDict(
        {"towers": torch.nn.ModuleList([torch.nn.Linear(1, 1), bags]), "s": sequences}
    )
    bags.table("a").write([1], [[1, 2, 3, 4]])
    sequences.table("s").write([2], [[5, 6]])
    hb.save(tmp_path, model, None)
    loaded = hb.load_tables(tmp_path)
    features = batch([2.0, 3.0, 4.0, 1.0], x=[[1, 9]], y=[[1]], s=[[2]])
    assert_same(loaded.get_submodule("towers.1")(features).to_dict(), bags(features).to_dict())
    assert_same(loaded.s(features)["s"].weights(), ids(2))
    assert loaded.s(features)["s"].values().tolist() == [[5, 6]]


def test_load_tables_gives_a_bare_collection_back(tmp_path):
    tables = two_tables(seed=3, hash_size=5)
    hb.save(tmp_path, tables, None)
    loaded = hb.load_tables(tmp_path)
    assert_same(snapshot(loaded), snapshot(tables))
    assert_same(loaded(random_batch(0)).values(), tables(random_batch(0)).values())
