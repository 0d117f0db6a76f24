"""Tables in host memory under a model on an accelerator that has no kernels of ours."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import hashbag as hb
from hashbag.devices.accelerator import accelerator_of
from hashbag.devices.near_memory import NearMemory
from tests.devices import scenarios
from tests.devices.support import (
    Model,
    assert_as_on_the_cpu,
    assert_near,
    batches,
    collection,
    fit,
    lanes,
    let_prefetching_catch_up,
    state,
)
from tests.support import assert_same, randn


@pytest.mark.parametrize("scenario", scenarios.ALL)
def test_they_train_as_under_a_model_on_the_cpu(accelerator, scenario):
    assert_as_on_the_cpu(accelerator, scenario, a={"hash_size": 17}, c={"placement": "host"})


@pytest.mark.parametrize("scenario", [scenarios.prefetching, scenarios.accumulating_and_clipping])
@pytest.mark.parametrize("cache_bytes", [0, 1 << 20])
def test_files_admission_and_eviction_do_too(accelerator, scenario, cache_bytes, tmp_path):
    tables = {"a": {"admit_after": 2}, "b": {"max_rows": 25, "evict": "lru"}}
    assert_as_on_the_cpu(
        accelerator, scenario, c={"placement": f"file:{tmp_path}"}, cache_bytes=cache_bytes, **tables
    )


def test_per_id_weights_get_their_gradient_on_their_own_device(accelerator):
    assert_near(scenarios.per_id_weights(accelerator), scenarios.per_id_weights("cpu"))


def test_prefetching_defers_updates_and_changes_no_bit(accelerator):
    model, reference = Model().to(accelerator), Model().to(accelerator)
    sparse, its_sparse = hb.optim.Adam(model), hb.optim.Adam(reference)
    features, losses, deferred = batches(8, samples=64, vocabulary=600), [], []
    for each in hb.prefetch(model, features):
        let_prefetching_catch_up(model)
        loss = model(each)
        let_prefetching_catch_up(model)
        loss.backward()
        with mock.patch.object(NearMemory, "use_idle_time"):
            sparse.step()
        deferred.append(model.tables._group.store.schedule._owner.catch_up())
        losses.append(loss.detach().cpu())
    assert all(deferred[:-1])
    assert lanes(model.tables) == {"ExchangeLane": [0, 1, 2]}
    assert hb.stats(model)["prefetched_lookups"] == 8
    assert_same(losses, fit(reference, its_sparse, features))
    assert_same(state(model, sparse), state(reference, its_sparse))


def test_threads_may_look_up_at_once(accelerator):
    model = Model().to(accelerator)
    fit(model, hb.optim.SGD(model), batches(2))
    tables, features = model.tables.eval(), batches(24)
    with ThreadPoolExecutor(4) as threads:
        outputs = list(threads.map(lambda each: tables(each).values().cpu(), features))
    assert_same(outputs, [tables(each).values().cpu() for each in features])


def test_prefetching_moves_all_but_the_ids(accelerator):
    model = Model().to(accelerator)
    for features, targets in hb.prefetch(model, [(*batches(1), randn(3))], device=accelerator):
        assert (features.device().type, targets.device) == ("cpu", accelerator)
        assert_same(targets.cpu(), randn(3))


def test_pinned_buffers_are_reused(accelerator):
    model = Model().to(accelerator)
    sparse, crossing = hb.optim.SGD(model), accelerator_of(accelerator).crossing
    fit(model, sparse, batches(2))
    before = [buffer.memory for buffer in crossing._idle]
    fit(model, sparse, batches(4))
    assert {id(buffer.memory) for buffer in crossing._idle} == set(map(id, before))
    assert len(before) == 2


def test_a_full_table_stops_the_step_of_all_collections(accelerator):
    small = hb.EmbeddingBagCollection([hb.EmbeddingBagConfig(name="d", embedding_dim=2, max_rows=3)])
    model = torch.nn.ModuleList([collection().to(accelerator), small.to(accelerator)])
    sparse = hb.optim.SGD(model)
    sum(tables(*batches(1)).values().sum() for tables in model).backward()
    with pytest.raises(hb.TableFullError, match='"d"'):
        sparse.step()
    assert hb.stats(model)["rows"] == 0
    small.table("d").requires_grad_(False)
    sparse.step()  # the others' gradients were kept
    assert len(model[0].table("a")) == len(batches(1)[0]["a"].values().unique())


def test_a_table_that_must_be_on_the_device_refuses_it(accelerator):
    tables = collection(b={"placement": "device"})
    with pytest.raises(ValueError, match=r'table "b".*NVIDIA'):
        tables.to(accelerator)
    assert tables(*batches(1)).values().is_cpu
    with pytest.raises(ValueError, match=r'table "b".*NVIDIA'):
        collection(b={"placement": "device"}, device=accelerator)


def test_tables_do_not_move_in_the_middle_of_a_step(accelerator):
    tables = collection()
    sparse = hb.optim.SGD(tables)
    for source, target in (("cpu", accelerator), (accelerator, "cpu")):
        first, second = (tables(*batches(1)).values().sum() for _ in range(2))
        first.backward()
        with pytest.raises(RuntimeError, match="hold a gradient"):
            tables.to(target)
        assert tables.device == torch.device(source)
        sparse.step()
        tables.to(target)
        with pytest.raises(RuntimeError, match="were moved"):
            second.backward()


def test_ids_on_a_third_device_are_refused(accelerator):
    with pytest.raises(ValueError, match="ids are on meta"):
        collection(device=accelerator)(batches(1)[0].to("meta"))
