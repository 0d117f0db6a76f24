"""Tables in a GPU's memory or behind its cache, and collections that mix placements."""

import gc
import pickle

import pytest
import torch

import hashbag as hb
from hashbag.devices import resident
from tests.devices import scenarios, standin
from tests.devices.support import (
    KEYS,
    Model,
    assert_as_on_the_cpu,
    assert_near,
    batches,
    collection,
    fit,
    lanes,
    never_waiting,
    state,
)
from tests.oracle import Oracle, Rule, Spec
from tests.support import OPTIMIZERS, assert_same, batch, ids, initial_rows, make_optimizer, randn

HOST = {"placement": "host"}
LAYOUTS = {
    "resident": ({"a": {"placement": "device"}, "c": {"hash_size": 17}}, {"ResidentLane": [0, 1, 2]}),
    "resident and host": ({"b": HOST}, {"ResidentLane": [0, 2], "ExchangeLane": [1]}),
    "all three": (
        {"a": HOST, "c": {"admit_after": 2, "max_rows": 20, "evict": "lfu"}},
        {"HostLane": [0], "ResidentLane": [1], "DirectedLane": [2]},
    ),
    "cached": ({"a": HOST, "c": HOST, "cache_bytes": 1 << 20}, {"ResidentLane": [1], "DirectedLane": [0, 2]}),
}


@pytest.mark.parametrize("scenario", scenarios.ALL)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_what_a_table_learns_does_not_depend_on_where_it_is(gpu, layout, scenario):
    options, expected = LAYOUTS[layout]
    assert lanes(collection(**options, device=gpu)) == expected
    assert_as_on_the_cpu(gpu, scenario, **options)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_agrees_with_the_oracle(gpu, name):
    specs = [Spec("a", 4, ("a",)), Spec("b", 3, ("d", "b"), "mean"), Spec("c", 8, ("c",))]
    oracle = Oracle(
        specs,
        Rule(name, 0.1, weight_decay=0.1),
        torch.arange(30),
        lambda spec, row_ids: initial_rows(row_ids, spec.dim, name=spec.name),
    )
    tables = collection(a=HOST, c={"max_rows": 99, "evict": "lru"}, device=gpu)
    sparse = make_optimizer(name, tables, weight_decay=0.1)
    for seed, features in enumerate(batches(3)):
        expected = torch.cat(list(oracle.lookup(KEYS, features.values(), features.lengths()).values()), 1)
        pooled, gradient = tables(features.to(gpu)).values(), randn(8, 18, seed=seed)
        assert_near(pooled.detach().cpu(), expected.detach().float())
        pooled.backward(gradient.to(gpu))
        expected.backward(gradient.double())
        sparse.step()
        oracle.step()
    for spec in specs:
        table = oracle.tables[spec.name]
        assert_same(tables.table(spec.name).ids(), table.ids[table.exists])
        assert_near(tables.table(spec.name).read(table.ids[table.exists]), table.weight[table.exists].float())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_rows_stay_within_rounding_of_the_cpus(gpu, dtype):
    outcomes = []
    for device in (gpu, "cpu"):
        model = Model(a={"dtype": dtype}, c={"dtype": dtype, "admit_after": 2}).to(device)
        fit(model, hb.optim.SGD(model, lr=0.1), batches(3))
        outcomes.append(state(model.tables))
    assert_same(*outcomes, tolerance=2 * torch.finfo(dtype).eps)
    rows = outcomes[0][0]["embedding_bags.a.weight"]
    assert_same(rows.to(dtype).float(), rows)


def test_per_id_weights_get_the_gradient_of_all_lanes(gpu):
    options = {"a": HOST, "c": {"admit_after": 2}}
    assert_near(scenarios.per_id_weights(gpu, **options), scenarios.per_id_weights("cpu", **options))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_checkpoints_pass_between_the_gpu_and_the_cpu(gpu, layout, tmp_path):
    def start(device):
        model = Model(**LAYOUTS[layout][0])
        return model, hb.optim.Adam(model, lr=0.1, eps=1e-3), model.to(device)

    for number, device in enumerate((gpu, "cpu", gpu)):
        model, sparse, _ = start(device)
        if number:
            hb.load(tmp_path, model.tables, [sparse])
        for features in batches(2, first=2 * number):
            fit(model, sparse, [features])
            hb.save(tmp_path, model.tables, [sparse], incremental=True)
    reference, its_sparse, _ = start("cpu")
    fit(reference, its_sparse, batches(6))
    assert_near(state(model, sparse), state(reference, its_sparse))


def test_an_exported_file_has_the_rows_on_the_gpu(gpu, tmp_path):
    model = Model().to(gpu)
    fit(model, hb.optim.SGD(model, lr=0.1), batches(2))
    hb.export(tmp_path / "tables.hb", model)
    (features,) = batches(1, vocabulary=60)
    assert_near(
        hb.open(tmp_path / "tables.hb")["tables"](features).values(),
        model.tables.eval()(features).values().cpu(),
    )


def test_the_cache_follows_the_model_and_counts_its_hits(gpu):
    model = Model(a=HOST, b=HOST, c=HOST, cache_bytes=1 << 20)
    sparse = hb.optim.SGD(model)
    fit(model, sparse, batches(2))
    assert hb.stats(model)["cache_hit_rate"] is None
    fit(model.to(gpu), sparse, batches(2) * 3)
    assert 0.5 < hb.stats(model)["cache_hit_rate"] < 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the emulator's memory can be limited")
def test_a_move_that_runs_out_of_memory_changes_nothing(gpu):
    model = Model(c={"hash_size": 1 << 17})
    sparse = hb.optim.Adam(model)
    fit(model, sparse, batches(1))
    before = state(model, sparse)
    gc.collect()
    standin.control("limit_memory", standin.control("bytes_held") + (3 << 20))
    try:
        with pytest.raises(MemoryError):
            model.to(gpu)
    finally:
        standin.control("limit_memory", 2**62)
    assert not any(map(model.tables._group.store.uses_device, range(3)))
    assert_same(state(model, sparse), before)
    fit(model, sparse, batches(1))


def test_a_pickled_collection_comes_back_on_its_device(gpu):
    model = Model(a=HOST, c={"admit_after": 2}).to(gpu)
    fit(model, hb.optim.SGD(model, lr=0.1), batches(2))
    twin = pickle.loads(pickle.dumps(model.tables))
    assert (twin.device, lanes(twin)) == (gpu, lanes(model.tables))
    assert_same(state(twin), state(model.tables))


def test_a_step_with_reserved_room_never_waits(gpu):
    room = {"num_embeddings": 1000}
    model = Model(a=room, b=room, c={"hash_size": 17}).to(gpu)
    sparse = hb.optim.Adam(model)
    first, *rest = (features.to(gpu) for features in batches(3))
    fit(model, sparse, [first])
    with never_waiting(gpu):
        for features in rest:
            model(features).backward()
            model.tables.unpooled(features)["b"].values().sum().backward()
            sparse.step()
            model.zero_grad(set_to_none=features is rest[0])
    assert sparse.state_dict()["state"][0]["step"] == 3


def test_counts_of_ids_do_not_outlive_an_edit_of_the_lengths(gpu):
    features = batch(a=[[1, 2]], b=[[3]], c=[[]], d=[[]]).to(gpu)
    features.lengths().copy_(ids(1, 2, 0, 0))
    outputs = collection(device=gpu).unpooled(features)
    assert [len(outputs[key].values()) for key in "ab"] == [1, 2]


@pytest.mark.parametrize(("options", "moves"), [({}, True), ({"b": HOST}, False)])
def test_prefetching_moves_the_ids_unless_the_host_needs_them(gpu, options, moves):
    (features,) = hb.prefetch(collection(**options, device=gpu), batches(1), device=gpu)
    assert features.device() == (gpu if moves else torch.device("cpu"))


def test_a_large_gradient_is_read_in_place_and_an_edit_of_it_is_refused(gpu):
    before, resident._BORROWED_BYTES = resident._BORROWED_BYTES, 0
    try:
        for scenario in (scenarios.accumulating_and_clipping, scenarios.unpooled):
            assert_as_on_the_cpu(gpu, scenario)
        tables, gradient = collection(device=gpu), randn(8, 18).to(gpu)
        sparse = hb.optim.SGD(tables)
        tables(*batches(1)).values().backward(gradient)
        gradient.zero_()
        with pytest.raises(RuntimeError, match="changed in place"):
            sparse.step()
        sparse.zero_grad()
        assert not tables._group.store.resident._borrowed
    finally:
        resident._BORROWED_BYTES = before


@pytest.mark.parametrize(
    ("features", "error"),
    [
        (batch(a=[[1, 2, 3]], b=[[]], c=[[]], d=[[]]), hb.TableFullError),
        (hb.KeyedJaggedTensor(list(KEYS), ids(1, 2), lengths=ids(1, 1, 1, 0)), ValueError),
    ],
)
def test_what_only_the_gpu_can_see_is_raised_by_the_next_call_that_waits(gpu, features, error):
    model = Model(a={"max_rows": 2}).to(gpu)
    sparse = hb.optim.SGD(model)

    def step_and_wait():
        fit(model, sparse, [features])
        hb.stats(model)

    with pytest.raises(error):
        step_and_wait()
    model.zero_grad()
    assert hb.stats(model)["rows"] == 0
    fit(model, sparse, [batch(a=[[1]], b=[[]], c=[[]], d=[[]])])
    assert hb.stats(model)["rows"] == 1
