"""What a load brings back, and what it refuses."""

import copy

import pytest
import torch

import hashbag as hb
from tests.checkpoint.support import Run, assert_same_future, chain
from tests.ranks.pool import Pool
from tests.support import (
    EXTREME_IDS,
    OPTIMIZERS,
    assert_same,
    backward,
    batch,
    ids,
    initial_rows,
    one_table,
    randn,
    random_batch,
    snapshot,
    train,
    two_tables,
)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("used", [(), (30, 31)], ids=["new", "used"])
def test_five_steps_a_load_and_five_more_equal_ten(tmp_path, optimizer, used):
    Run(0, optimizer).train(*range(5)).save(tmp_path)
    resumed = Run(1, optimizer).train(*used).load(tmp_path).train(*range(5, 10))
    assert_same_future(resumed, Run(0, optimizer).train(*range(10)))


def _resume(path):
    Run(1).load(path).train(*range(5, 10)).save(path, incremental=True)


def test_a_new_process_resumes_to_the_same_bits(tmp_path, set_threads):
    set_threads(1)  # as in the pool; torch rounds its own layers by the thread count
    Run().train(*range(5)).save(tmp_path / "saved")
    with Pool(1, tmp_path) as pool:
        pool.run(_resume, tmp_path / "saved")
    assert_same_future(Run(2).load(tmp_path / "saved"), Run().train(*range(10)))


@pytest.mark.parametrize("row_ids", [[], EXTREME_IDS, range(300)], ids=["empty", "extreme", "many parts"])
@pytest.mark.parametrize("dim", [1, 37])
@pytest.mark.usefixtures("small_parts")
def test_every_row_returns(tmp_path, row_ids, dim):
    saved, loaded, rows = one_table(dim), one_table(dim), randn(len(row_ids), dim)
    saved.table("a").write(ids(*row_ids), rows)
    loaded.table("a").write([1000], randn(1, dim))
    hb.save(tmp_path, saved, None)
    assert hb.load(tmp_path, loaded) is None
    assert loaded.table("a").ids().tolist() == list(row_ids)
    assert_same(loaded.table("a").read(ids(*row_ids)), rows)


def test_new_ids_start_by_the_saved_seed_also_in_a_copy(tmp_path):
    hb.save(tmp_path, one_table(seed=2**64 - 1), [])
    tables = one_table(seed=1)
    hb.load(tmp_path, tables)
    for model in (tables, copy.deepcopy(tables)):
        assert_same(model(batch(a=[[9]])).values().detach(), initial_rows(ids(9), seed=2**64 - 1))


def test_a_load_drops_pending_gradients(tmp_path):
    saved, run = Run().train(0).save(tmp_path), Run(1)
    run.model(random_batch(5, "abcd")).backward()
    assert_same_future(run.load(tmp_path), saved)


def test_a_save_keeps_pending_gradients(tmp_path):
    runs = Run(), Run()
    for run in runs:
        run.model(random_batch(5, "abcd")).backward()
    assert_same_future(runs[0].save(tmp_path), runs[1])


def test_a_load_inside_a_prefetching_loop_voids_what_was_found(tmp_path):
    def trained(loop):
        run = Run().train(0, 1).save(tmp_path)
        for step, features in enumerate(loop(run.model, [random_batch(n, "abcd") for n in range(6)])):
            if step == 3:
                run.load(tmp_path)
            run.model(features).backward()
            run.sparse.step()
        return run.state()

    assert_same(trained(hb.prefetch), trained(lambda _, batches: batches))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_tables_load_with_other_types_and_policies(tmp_path, dtype):
    saved = chain(tmp_path)
    changes = {
        "a": {"admit_after": None, "max_rows": 2, "evict": "lru", "dtype": dtype},
        "b": {"max_rows": None, "evict": None, "admit_after": 3, "dtype": dtype},
        "c": {"placement": "remote", "dtype": dtype},
        "d": {"ttl_steps": None, "dtype": dtype},
    }
    run = Run(1, **changes).load(tmp_path)
    for name in changes:
        row_ids = saved.table(name).ids()
        assert_same(run.table(name).ids(), row_ids)
        assert_same(run.table(name).read(row_ids), saved.table(name).read(row_ids).to(dtype).float())
    assert_same(run.sparse.state_dict(), saved.sparse.state_dict())
    assert len(run.train(4).table("a")) == 2
    assert_same_future(run.save(tmp_path, incremental=True), Run(2, **changes).load(tmp_path))


def test_values_that_fp16_cannot_hold_are_refused(tmp_path):
    saved, tables = one_table(1), one_table(1, dtype=torch.float16)
    saved.table("a").write([1], [[1e6]])
    hb.save(tmp_path, saved, None)
    with pytest.raises(hb.CheckpointError, match=r'table "a" .* too large for fp16'):
        hb.load(tmp_path, tables)
    assert len(tables.table("a")) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"d": {"embedding_dim": 2}}, '"d" has embedding_dim=2, but was saved with embedding_dim=1'),
        ({"c": {"hash_size": 12}}, '"c" has hash_size=12, but was saved with hash_size=11'),
        ({"c": {"hash_size": None}}, '"c" has hash_size=None'),
        ({"b": {"max_rows": 11, "evict": None}}, '"b" has max_rows=11, but was saved with 12 rows'),
        ({"optimizer": "RowwiseAdam"}, '"a" has the optimizer RowwiseAdam, but was saved with Adam'),
    ],
)
@pytest.mark.parametrize("strict", [True, False])
def test_a_table_that_does_not_fit_is_refused_by_name(tmp_path, options, message, strict):
    chain(tmp_path)
    run = Run(1, **options)
    with pytest.raises(hb.CheckpointError, match=message):
        run.load(tmp_path, strict=strict)
    assert_same(run.state(), Run(1, **options).state())


def test_added_and_removed_tables_need_strict_false(tmp_path):
    saved = two_tables(seed=3)
    optimizer = hb.optim.Adam(saved, lr=0.3)
    train(saved, optimizer, random_batch(0))
    hb.save(tmp_path, saved, optimizer)

    def make(seed):
        configs = [hb.EmbeddingBagConfig(name=name, embedding_dim=3) for name in "cb"]
        tables = hb.EmbeddingBagCollection(configs, seed=seed)
        return tables, hb.optim.Adam(tables, lr=0.1)

    tables, other = make(4)
    tables.table("c").write([5], [[1, 2, 3]])
    with pytest.raises(hb.CheckpointError, match=r"lacks \['c'\] and also has \['a'\]"):
        hb.load(tmp_path, tables, other)
    hb.load(tmp_path, tables, other, strict=False)
    assert tables.table("c").read([5]).tolist() == [[1, 2, 3]]
    assert_same(other.state_dict()["state"][1], optimizer.state_dict()["state"][1])
    assert [group["lr"] for group in other.param_groups] == [0.1, 0.3]

    hb.save(tmp_path, tables, other, incremental=True)
    again = make(5)
    hb.load(tmp_path, *again)
    assert_same(snapshot(*again), snapshot(tables, other))
    seeded = [initial_rows(ids(99), 3, name=name, seed=seed) for name, seed in (("c", 4), ("b", 3))]
    assert_same(again[0](batch(c=[[99]], b=[[99]])).values().detach(), torch.cat(seeded, 1))


def test_table_optimizers_are_matched_by_table_in_any_order(tmp_path):
    def make():
        tables = two_tables()
        return tables, hb.optim.Adam(tables, tables=["a"]), hb.optim.Adagrad(tables, tables=["b"])

    saved, loaded = make(), make()
    backward(saved[0], random_batch(0))
    for optimizer in saved[1:]:
        optimizer.step()
    hb.save(tmp_path, saved[0], saved[1:])
    hb.load(tmp_path, loaded[0], reversed(loaded[1:]))
    assert_same(snapshot(*loaded), snapshot(*saved))


def test_tables_saved_after_different_steps_cannot_share_an_optimizer(tmp_path):
    saved, tables = two_tables(), two_tables()
    optimizers = [hb.optim.Adam(saved, tables=[name]) for name in "ab"]
    train(saved, optimizers[0], random_batch(0))
    hb.save(tmp_path, saved, optimizers)
    with pytest.raises(hb.CheckpointError, match="after 1 and 0 steps"):
        hb.load(tmp_path, tables, hb.optim.Adam(tables))


def test_an_optimizer_that_was_not_saved_needs_strict_false(tmp_path):
    saved = Run().train(0)
    hb.save(tmp_path, saved.model, None)
    with pytest.raises(hb.CheckpointError, match="saved with no optimizer"):
        Run(1).load(tmp_path)
    assert_same(snapshot(Run(1).load(tmp_path, strict=False).model), snapshot(saved.model))


def test_wrong_arguments_are_named(tmp_path):
    tables = one_table()
    with pytest.raises(ValueError, match='table "a" that is not in this model'):
        hb.save(tmp_path, tables, hb.optim.SGD(one_table()))
    with pytest.raises(TypeError, match=r"state_dict.* but one is True"):
        hb.save(tmp_path, tables, True)
    with pytest.raises(TypeError, match="pass the model itself"):
        hb.save(tmp_path, tables.state_dict(), None)
    with pytest.raises(FileNotFoundError, match="no checkpoint") as raised:
        hb.load(tmp_path / "absent", tables)
    assert isinstance(raised.value, hb.CheckpointError)
    assert not list(tmp_path.iterdir())
