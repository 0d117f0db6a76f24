"""Incremental saves, and compaction."""

import random
import shutil

import pytest

import hashbag as hb
from hashbag.checkpoint import compact
from tests.checkpoint.support import Run, assert_same_future, chain, kinds, parts_in, read_manifest, strays
from tests.support import assert_same, batch, ids, one_table, randn, snapshot, train


def test_a_delta_holds_only_the_changed_rows_and_the_deletions(tmp_path):
    tables = one_table()
    optimizer = hb.optim.Adam(tables)
    tables.table("a").write(ids(*range(1000)), randn(1000, 4))
    hb.save(tmp_path, tables, optimizer, incremental=True)
    train(tables, optimizer, batch(a=[[1, 2, 2, 5000]]))
    tables.table("a").erase([7, 8])
    for _ in range(2):
        hb.save(tmp_path, tables, optimizer, incremental=True)
    links = hb.inspect(tmp_path)["chain"]
    assert [(link["kind"], link["rows"], link["deletions"]) for link in links] == [
        ("full", 1000, 0),
        ("incremental", 3, 2),
        ("incremental", 0, 0),
    ]
    assert sum(link["bytes"] for link in links) == sum(
        p.stat().st_size for p in tmp_path.glob("*.safetensors")
    )


def test_an_id_that_is_evicted_between_two_saves_is_absent(tmp_path):
    tables = one_table(max_rows=2, evict="lru")
    optimizer = hb.optim.SGD(tables)
    for row_id in (1, 2, 3):
        train(tables, optimizer, batch(a=[[row_id]]))
        hb.save(tmp_path, tables, optimizer, incremental=True)
    assert hb.load_tables(tmp_path).table("a").ids().tolist() == [2, 3]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.usefixtures("small_parts")
def test_any_history_loads_as_it_was_saved(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(compact, "_IDS_AT_ONCE", 50)
    choose, run = random.Random(seed), Run()
    for step in range(10):
        for _ in range(choose.randrange(4)):
            table, some = run.table(choose.choice("abcd")), choose.sample(range(60), 5)
            match choose.randrange(5):
                case 0:
                    table.write(some, randn(5, table.stats()["dim"], seed=step))
                case 1:
                    table.erase(some)
                case 2:
                    run.model.load_state_dict(Run().train(step).model.state_dict())
                case _:
                    run.train(step)
        run.save(tmp_path, incremental=True)
        if step in (4, 8):
            hb.compact(tmp_path)
        loaded = Run(1).load(tmp_path)
        assert_same(loaded.state(), run.state())
        run = loaded if step == 6 else run
    assert kinds(tmp_path) == ["full", "incremental"]
    assert not strays(tmp_path)
    assert_same_future(loaded, run)


def test_a_full_save_replaces_the_chain(tmp_path):
    run = chain(tmp_path)
    assert kinds(tmp_path) == ["full", "incremental", "incremental"]
    run.train(4).save(tmp_path)
    assert kinds(tmp_path) == ["full"]
    assert not strays(tmp_path)


def _another_folder(run, path):
    run.train(4).save(path.with_name("other"))


def _another_run(run, path):
    Run(1).train(9).save(path)


def _a_rolled_back_folder(run, path):
    shutil.copytree(path, path.with_name("backup"))
    run.train(4).save(path, incremental=True)
    shutil.rmtree(path)
    path.with_name("backup").rename(path)


def _a_new_optimizer(run, path):
    run.optimizers[0] = hb.optim.Adam(run.model)


def _an_older_optimizer(run, path):
    spare = hb.optim.Adam(run.model)
    run.save(path)
    run.optimizers[0] = spare


def _a_save_without_optimizers(run, path):
    hb.save(path, run.model, None, incremental=True)


def _a_load_without_optimizers(run, path):
    hb.load(path, run.model)


def _an_optimizers_loaded_state(run, path):
    run.sparse.load_state_dict(Run().train(0).sparse.state_dict())


def _lost_parts(run, path):
    for part in parts_in(read_manifest(path)):
        (path / part["file"]).unlink()


def _a_damaged_manifest(run, path):
    (path / "manifest.json").write_bytes((path / "manifest.json").read_bytes()[:-9])


@pytest.mark.parametrize(
    "event",
    [
        _another_folder,
        _another_run,
        _a_rolled_back_folder,
        _a_new_optimizer,
        _an_older_optimizer,
        _a_save_without_optimizers,
        _a_load_without_optimizers,
        _an_optimizers_loaded_state,
        _lost_parts,
        _a_damaged_manifest,
    ],
)
def test_tables_are_written_whole_when_they_are_not_relative_to_the_head(tmp_path, event):
    path = tmp_path / "checkpoint"
    run = chain(path)
    event(run, path)
    run.save(path, incremental=True)
    assert kinds(path) == ["full"]
    assert not strays(path)
    loaded = Run(2).load(path)
    assert_same(snapshot(loaded.model), snapshot(run.model))
    assert_same(loaded.sparse.state_dict()["state"], run.optimizers[0].state_dict()["state"])


def test_compaction_needs_a_sound_checkpoint_and_keeps_a_damaged_one(tmp_path):
    with pytest.raises(hb.CheckpointError, match="no checkpoint"):
        hb.compact(tmp_path / "absent")
    assert not list(tmp_path.iterdir())
    chain(tmp_path)
    part = tmp_path / read_manifest(tmp_path)["tables"][3]["layers"][0]["rows"][0]["file"]
    part.write_bytes(bytes(part.stat().st_size))
    before = set(tmp_path.iterdir())
    with pytest.raises(hb.CheckpointError, match=part.name):
        hb.compact(tmp_path)
    assert set(tmp_path.iterdir()) == before
