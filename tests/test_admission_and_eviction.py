"""Which ids a table holds, and what they learn, under admit_after, evict and ttl_steps."""

import copy
import pickle

import pytest
import torch

import hashbag as hb
from tests.population import POLICIES, Population, label
from tests.support import assert_close, assert_same, backward, batch, ids, initial_rows, one_table, train


def singles(values):
    values = torch.as_tensor(values, dtype=torch.int64)
    return hb.KeyedJaggedTensor(["a"], values, lengths=torch.ones(len(values), dtype=torch.int64))


def stream(steps, size=25, universe=150, seed=0):
    """Skewed ids of both signs, whose favourites drift."""
    generator = torch.Generator().manual_seed(seed)
    for step in range(steps):
        yield (torch.rand(size, generator=generator) ** 3 * universe).long() + step * universe // 200 - 10


def made(**policy):
    tables = one_table(**policy)
    return tables, tables.table("a"), hb.optim.Adagrad(tables, lr=0.5)


def feed(tables, optimizer, *steps):
    train(tables, optimizer, *map(singles, steps))


@pytest.mark.parametrize("loop", [lambda _, batches: batches, hb.prefetch], ids=["plain", "prefetch"])
@pytest.mark.parametrize("policy", POLICIES, ids=label)
def test_rows_come_learn_and_go_as_in_a_table_that_is_managed_by_hand(policy, loop, set_threads):
    set_threads(1)
    (tables, table, optimizer), population = made(**policy), Population(**policy)
    plain, plain_table, plain_optimizer = made()
    for step, features in enumerate(loop(tables, [singles(values) for values in stream(120)])):
        values = features.values().tolist()
        before = set(population.uses)
        learning, gone = population.step(values)
        assert_same(tables(features).values() != 0, torch.tensor([[i in learning] * 4 for i in values]))
        train(tables, optimizer, features)

        feed(plain, plain_optimizer, [i for i in values if i in learning])
        admitted = ids(*(population.uses.keys() - before - learning))
        plain_table.write(admitted, initial_rows(admitted))
        plain_table.erase(ids(*gone))
        if step % 17 == 5:
            for each in (table, plain_table):
                each.write([1000 + step, values[0]], torch.ones(2, 4))
                each.erase(values[1:4])
            population.write([1000 + step, values[0]])
            population.erase(values[1:4])
        assert table.ids().tolist() == sorted(population.uses)
        assert_same(tables.state_dict(), plain.state_dict())
    assert_same(optimizer.state_dict()["state"], plain_optimizer.state_dict()["state"])
    expected = population.totals | {"waiting": len(population.waiting)}
    for stats in (table.stats(), hb.stats(tables)):
        assert {name: stats[name] for name in expected} == expected


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("evict", ["lru", "lfu"])
def test_a_large_table_evicts_in_exact_order_and_reuses_its_memory(evict, threads, set_threads):
    set_threads(threads)
    policy = {"admit_after": 2, "max_rows": 12_000, "evict": evict, "ttl_steps": 15}
    (tables, table, optimizer), population = made(**policy), Population(**policy)
    for values in stream(30, size=9000, universe=60_000):
        feed(tables, optimizer, values)
        population.step(values.tolist())
        assert table.ids().tolist() == sorted(population.uses)
    assert table.stats()["evicted"] > 10_000
    assert table.stats()["weight_bytes"] <= (12_000 + 4500) * 16


def test_an_id_is_admitted_by_the_step_that_completes_its_count_and_learns_from_the_next():
    tables, table, optimizer = made(admit_after=3)
    feed(tables, optimizer, [7, 7, 8])
    assert len(table) == 0
    feed(tables, optimizer, [7, 8])
    assert_same(table.read([7, 8]), torch.cat([initial_rows(ids(7)), torch.zeros(1, 4)]))
    feed(tables, optimizer, [7])
    assert_close(table.read([7]), initial_rows(ids(7)) + 0.5)


def test_a_write_ends_an_ids_wait_and_its_count():
    tables, table, optimizer = made(admit_after=3, ttl_steps=1)
    feed(tables, optimizer, [7, 7])
    table.write([7], torch.ones(1, 4))
    feed(tables, optimizer, [], [7])
    assert len(table) == 0


def test_only_finished_steps_count():
    tables, table, optimizer = made(admit_after=2)
    for _ in range(3):
        tables(singles([7]))
        backward(tables, singles([7]))
        optimizer.zero_grad()
        optimizer.step()
    assert table.stats()["waiting"] == 0
    for _ in range(2):
        backward(tables, singles([7]))
    optimizer.step()
    assert table.ids().tolist() == [7]


def test_a_step_that_finds_the_table_full_counts_nothing():
    tables, table, optimizer = made(admit_after=2, max_rows=1)
    feed(tables, optimizer, [1, 2, 3])
    with pytest.raises(hb.TableFullError):
        feed(tables, optimizer, [1, 2, 4])
    optimizer.zero_grad()
    feed(tables, optimizer, [4, 3])
    assert table.ids().tolist() == [3]
    assert (table.stats()["waiting"], table.stats()["refused"]) == (3, 5)


def test_ids_that_wait_for_admission_add_nothing_to_the_norm_or_to_their_weights_gradient():
    tables = one_table(admit_after=5, is_weighted=True)
    _optimizer = hb.optim.SGD(tables)
    features = batch(a=[[1, 2]], weights=torch.tensor([2.0, 3.0], requires_grad=True))
    tables.table("a").write([1], torch.ones(1, 4))
    tables(features).values().sum().backward()
    assert features.weights().grad.tolist() == [4, 0]
    assert float(hb.optim.clip_grad_norm_(tables, 100)) == 4  # four values of 2


def test_counts_take_bounded_memory_and_the_recent_ones_stay_exact():
    tables, table, optimizer = made(admit_after=2, dim=1)
    size = 2**18
    for step in range(14):
        feed(tables, optimizer, torch.arange(step * size, (step + 1) * size))
        assert table.stats()["waiting"] <= 2**21
    assert (len(table), table.stats()["policy_bytes"] < 80e6) == (0, True)
    recent = torch.arange(10 * size, 14 * size, 7)
    feed(tables, optimizer, torch.cat([torch.arange(100), recent]))
    assert_same(table.ids(), recent)


def test_a_table_that_is_frozen_or_left_out_does_not_age():
    tables = hb.EmbeddingBagCollection(
        [hb.EmbeddingBagConfig(name=n, embedding_dim=2, ttl_steps=2) for n in "ab"]
    )
    optimizer = hb.optim.SGD(tables)
    train(tables, optimizer, batch(a=[[1]], b=[[1]]))
    tables.table("a").requires_grad_(False)
    train(tables, optimizer, batch(a=[[]], b=[[]]))
    optimizer.step()
    assert (len(tables.table("a")), len(tables.table("b"))) == (1, 1)
    train(tables, optimizer, batch(a=[[]], b=[[]]))
    assert (len(tables.table("a")), len(tables.table("b"))) == (1, 0)


def test_a_write_or_load_evicts_nothing_until_the_next_step():
    source = one_table()
    source.table("a").write(torch.arange(10), torch.ones(10, 4))
    tables, table, optimizer = made(max_rows=3, evict="lru", admit_after=9)
    tables.load_state_dict(source.state_dict())
    table.write([20], torch.ones(1, 4))
    assert len(table) == 11
    feed(tables, optimizer, [0, 1])
    assert table.ids().tolist() == [0, 1, 20]


def test_a_row_that_is_evicted_between_a_lookup_and_its_step_starts_afresh():
    tables, table, optimizer = made(max_rows=1, evict="lru")
    feed(tables, optimizer, [1])
    earlier = tables(singles([1])).values()
    feed(tables, optimizer, [2], [3])
    earlier.sum().backward()
    optimizer.step()
    assert table.ids().tolist() == [1]
    assert_close(table.read([1]), initial_rows(ids(1)) - 0.5)


@pytest.mark.parametrize("twin_of", [copy.deepcopy, lambda tables: pickle.loads(pickle.dumps(tables))])
def test_a_copy_goes_on_as_the_original_does(twin_of):
    tables = one_table(**POLICIES[-1], dtype=torch.bfloat16)
    steps = list(stream(60))
    feed(tables, hb.optim.SGD(tables, lr=0.1), *steps[:30])
    twin = twin_of(tables)
    for each in (tables, twin):
        feed(each, hb.optim.SGD(each, lr=0.1), *steps[30:33])
    assert_same(twin.state_dict(), tables.state_dict())


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ({"evict": "lru"}, "evict needs max_rows"),
        ({"evict": "fifo", "max_rows": 1}, "evict must be lru or lfu"),
        ({"admit_after": -1}, "admit_after must be from 1"),
        ({"admit_after": 2**31}, "admit_after must be from 1"),
        ({"ttl_steps": 0}, "ttl_steps must be from 1"),
        ({"hash_size": 5, "ttl_steps": 3}, "hash_size table always exist"),
        ({"hash_size": 5, "admit_after": 3}, "hash_size table always exist"),
    ],
)
def test_bad_settings_are_refused_by_name(policy, message):
    with pytest.raises(ValueError, match=f'table "a": .*{message}'):
        one_table(**policy)
