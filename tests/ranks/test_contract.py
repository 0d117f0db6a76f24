"""Any world learns what one process learns from the joined batch."""

import contextlib
import itertools
import time
from dataclasses import replace

import pytest
import torch

import hashbag as hb
from tests.oracle import Oracle, Rule
from tests.ranks import workload
from tests.ranks.job import TOLERANCE, Job, on, spread
from tests.ranks.workload import NAMES, SEED, SPECS, UNIVERSE, Model, make_batch, step
from tests.support import OPTIMIZERS, assert_same, randn

_turns = itertools.count()


def next_jobs():
    """Every world size, with and without memory ranks. Prefetch and the options change from call to call."""
    turn = next(_turns)
    local = [(ranks, 0, (ranks + turn) % 2 == 0) for ranks in (1, 2, 3, 4)]
    one_trainer, plain = [(2, 1), (3, 2)][turn % 2], [(4, 2), (2, 1), (4, 1), (3, 1)][turn % 4]
    return spread([*local, (*one_trainer, True), (3, 1, True), (4, 2, True), (*plain, False)], turn)


def everywhere(test):
    return on(*next_jobs())(test)


def everywhere_with(name, values, rounds=1):
    """The jobs take the values in turn."""
    jobs = [job for _ in range(rounds) for job in next_jobs()]
    return pytest.mark.parametrize(("job", name), list(zip(jobs, itertools.cycle(values))), ids=str)


def initial_rows(spec, row_ids):
    features = hb.KeyedJaggedTensor(["x"], row_ids, lengths=torch.ones_like(row_ids))
    config = workload.config(replace(spec, features=("x",)))
    return hb.EmbeddingBagCollection([config], seed=SEED)(features).values().detach()


@everywhere_with("optimizer", OPTIMIZERS, rounds=3)
def test_each_optimizer_with_weight_decay_follows_the_float64_oracle(job, optimizer):
    tables, (sparse, _) = job.start(job.tables(), optimizer, weight_decay=0.2)
    oracle = Oracle(SPECS, Rule(optimizer, lr=0.1, weight_decay=0.2, eps=0.05), UNIVERSE, initial_rows)
    for index, batch in enumerate(job.loop(tables, job.batches())):
        pooled = tables(batch.features)
        job.loss(pooled.values() - batch.labels[:, None]).backward()
        step([sparse])

        joined = workload.join([make_batch(rank, index) for rank in range(job.trainers)])
        outputs = oracle.lookup(joined.features.keys(), joined.features.values(), joined.features.lengths())
        expected = torch.cat(list(outputs.values()), 1)
        (expected - joined.labels[:, None]).square().sum(1).mean().backward()
        oracle.step()
        assert pooled.keys() == list(outputs)
        assert_same(pooled.values(), expected.chunk(job.trainers)[job.rank].float(), TOLERANCE)
    for name, table in oracle.tables.items():
        assert_same(tables.table(name).ids(), table.ids[table.exists])
        assert_same(
            tables.table(name).read(table.ids[table.exists]), table.weight[table.exists].float(), TOLERANCE
        )


@everywhere_with("optimizer", OPTIMIZERS, rounds=2)
def test_a_model_trains_with_batches_of_different_sizes(job, optimizer):
    model, optimizers = job.start(optimizer=optimizer)
    batches = job.batches(5, samples=lambda rank, step: (7, 0, 1, 12, 3)[(2 * rank + step) % 5])
    job.train(model, optimizers, batches)
    job.note_state(model, optimizers)


@everywhere_with("learned", [False, True, True])
def test_weights_of_ids_apply_and_get_their_gradient(job, learned):
    model, optimizers = job.start(Model(job.tables(is_weighted=True)))
    for batch in job.loop(model, job.batches()):
        features = batch.features
        weights = features.weights().clone().requires_grad_(learned)
        batch.features = hb.KeyedJaggedTensor(features.keys(), features.values(), weights, features.lengths())
        job.forward(model, batch).backward()
        if learned:
            job.note_own(*(weights.grad * len(job.parts)).split(features.length_per_key()))
        step(optimizers)
    job.note_state(model, optimizers)


@everywhere_with("kind", ["bags", "sequences", "bags"])
def test_unpooled_lookups_train_only_the_features_that_are_used(job, kind):
    configs = [workload.config(spec, hb.EmbeddingConfig, **job.placement(spec.name)) for spec in SPECS]
    tables = job.tables() if kind == "bags" else hb.EmbeddingCollection(configs, seed=SEED)
    tables, optimizers = job.start(tables, "Adam", weight_decay=0.2)
    for batch in job.loop(tables, job.batches()):
        outputs = tables.unpooled(batch.features) if kind == "bags" else tables(batch.features)
        job.note(list(outputs))
        job.note_own(*(part for output in outputs.values() for part in (output.values(), output.lengths())))
        sum(job.loss(outputs[name].values() - 1) for name in ("history", "tag", "bucket")).backward()
        step(optimizers)
    job.note_state(tables, optimizers)


class TwoCollections(Model):
    def __init__(self, job):
        super().__init__(job.tables(SPECS[:2]))
        self.more = job.tables(SPECS[2:])

    def embed(self, features):
        history = self.tables.unpooled(features)["history"].to_padded_dense(3).sum((1, 2))
        pooled = torch.cat([self.tables(features).values(), self.more(features).values()], 1)
        return pooled + 0.1 * history[:, None]


@everywhere
def test_two_collections_with_pooled_and_unpooled_lookups_make_one_update(job):
    model, optimizers = job.start(TwoCollections(job))
    job.train(model, optimizers, job.batches())
    job.note_state(model, optimizers)


@everywhere
def test_two_optimizers_follow_their_own_schedules(job):
    model = job.distribute(Model(job.tables()))
    often, dense = workload.optimizers(model, "Adam", tables=["user", "item"])
    seldom, _ = workload.optimizers(model, "Adagrad", tables=["tag", "bucket"], initial_accumulator_value=0.1)
    optimizers = job.serve([often, seldom, dense])
    seldom.param_groups[1].update(lr=0.3, weight_decay=0.1)
    schedulers = [
        torch.optim.lr_scheduler.OneCycleLR(often, max_lr=0.2, total_steps=8),  # changes the betas too
        torch.optim.lr_scheduler.ExponentialLR(seldom, 0.5),
    ]
    for index, batch in enumerate(job.loop(model, job.batches(5))):
        job.forward(model, batch).backward()
        step([often, dense])
        schedulers[0].step()
        if index % 2 == 0:
            step([seldom])
            schedulers[1].step()
    job.note_state(model, optimizers)


@everywhere_with("no_sync", [True, False, True])
def test_micro_batches_accumulate(job, no_sync):
    model, optimizers = job.start()
    for index, batch in enumerate(job.loop(model, job.batches(6))):
        final = index % 3 == 2
        with job.no_sync(model) if no_sync and not final else contextlib.nullcontext():
            job.forward(model, batch).backward()
        if final:
            step(optimizers)
    job.note_state(model, optimizers)


@everywhere
def test_a_dropped_gradient_leaves_no_trace(job):
    model, optimizers = job.start(optimizer="Adam")
    for index, batch in enumerate(job.loop(model, job.batches(6))):
        loss = job.forward(model, batch)
        if index == 4:
            continue
        loss.backward()
        if index == 0:
            model.zero_grad()
        elif index == 2:
            for optimizer in optimizers:
                optimizer.zero_grad()
        else:
            step(optimizers)
    step(optimizers)
    job.note_state(model, optimizers)


@everywhere
def test_clipping_goes_by_the_norm_of_the_averaged_gradients(job):
    model, optimizers = job.start(optimizer="SGD")
    for batch, bound in zip(job.loop(model, job.batches()), [0.1, 100, 0.3, 0.2], strict=True):
        job.forward(model, batch).backward()
        norm = hb.optim.clip_grad_norm_(model, bound)
        assert (norm > bound) == (bound < 100)
        job.note(norm)
        step(optimizers)
    job.note_state(model, optimizers)


@everywhere_with("clips", [False, True, False])
def test_an_overflow_on_one_rank_under_a_scaler_skips_the_step_on_all(job, clips):
    model, optimizers = job.start(optimizer="RowwiseAdam")
    scaler = torch.amp.GradScaler("cpu", init_scale=256, growth_interval=2)
    for index, batch in enumerate(job.loop(model, job.batches(5))):
        embedded = model.embed(batch.features)
        if index in (1, 2) and job.trainers - 1 in job.parts:
            gain = torch.ones_like(embedded)  # only one table overflows, and no dense layer
            gain[-workload.SAMPLES :, 0 if index == 1 else -1] = torch.inf
            embedded.register_hook(gain.mul)
        scaler.scale(job.loss(model.predict(embedded, batch.dense) - batch.labels)).backward()
        if clips:
            for optimizer in optimizers:
                scaler.unscale_(optimizer)
            hb.optim.clip_grad_norm_(model, 0.5)
        for optimizer in optimizers:
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()
        assert scaler.get_scale() == [256, 128, 64, 64, 128][index]
    assert optimizers[0].state_dict()["state"][0]["step"] == 3
    job.note_state(model, optimizers)


@everywhere
def test_tables_freeze_and_thaw_between_steps(job):
    model, optimizers = job.start()
    frozen = [["item"], ["item", "user"], [], NAMES, ["bucket"]]
    for batch, names in zip(job.loop(model, job.batches(5)), frozen, strict=True):
        for name in NAMES:
            model.tables.table(name).requires_grad_(name not in names)
        job.forward(model, batch).backward()
        step(optimizers)
    job.note_state(model, optimizers)


@everywhere
def test_eval_between_steps_reads_the_latest_rows_and_leaves_no_trace(job):
    model, optimizers = job.start()
    for index, batch in enumerate(job.loop(model, job.batches())):
        job.forward(model, batch).backward()
        step(optimizers)
        model.eval()
        with torch.no_grad():
            if index == 1:  # the very batch that has been prefetched for training
                job.forward(model, job.batch(index + 1))
            elif index == 2:
                for held_out in job.loop(model, job.batches(2, first=5)):
                    job.forward(model, held_out)
        model.train()
    job.note_state(model, optimizers)


@everywhere
def test_reads_writes_and_erases_between_steps_are_seen_by_the_next_lookup(job):
    model, optimizers = job.start(optimizer="Adagrad")
    tables = [model.tables.table(name) for name in NAMES]

    def edit(index):
        for table, spec in zip(tables, SPECS, strict=True):
            for rank in job.parts:  # neighbours overlap, and the higher rank wins
                some = UNIVERSE[3 * rank :: 2][:14]
                if index % 2:
                    table.write(some, randn(len(some), spec.dim, seed=rank))
                else:
                    table.erase(some)

    for index, batch in enumerate(job.loop(model, job.batches(6))):
        job.forward(model, batch).backward()
        if index in (3, 4):
            edit(index)
        step(optimizers)
        if index == 0:
            job.note_own(*(torch.cat([t.read(UNIVERSE[rank::2]) for rank in job.parts]) for t in tables))
        elif index in (1, 2):
            edit(index)
    job.note([(len(table), table.ids()) for table in tables])
    job.note_state(model, optimizers)


@everywhere
def test_loading_an_earlier_state_between_steps_takes_training_back(job):
    model, optimizers = job.start(optimizer="Adam")
    for index, batch in enumerate(job.loop(model, job.batches())):
        job.forward(model, batch).backward()
        step(optimizers)
        if index == 0:
            job.note_state(model, optimizers)
        elif index == 2:
            model.load_state_dict(job.shared_notes[0][0])
            optimizers[0].load_state_dict(job.shared_notes[0][1])
    job.note_state(model, optimizers)


@everywhere
def test_a_batch_that_the_loop_edits_or_skips_is_taken_as_it_is(job):
    model, optimizers = job.start()
    for index, batch in enumerate(job.loop(model, job.batches(5))):
        if index == 2:
            continue
        if index in (1, 3) and job.trainers - 1 in job.parts:  # the other trainers' batches stay as they were
            history = batch.features["history"]
            history.values().numpy()[int(history.offsets()[-1 - workload.SAMPLES]) :] ^= 1
        job.forward(model, batch).backward()
        step(optimizers)
    job.note_state(model, optimizers)


def large_batch(rank, index):
    """Some ids recur within a batch and between batches, and most do not."""
    generator = torch.Generator().manual_seed(1000 * rank + index)
    lengths = torch.randint(18, (6 * 500,), generator=generator)
    values = torch.randint(30_000, (int(lengths.sum()),), generator=generator) * 0x1E3779B97F4A7C15
    features = hb.KeyedJaggedTensor(list(workload.LONGEST_BAG), values, torch.ones(len(values)), lengths)
    return workload.Batch(features, torch.zeros(500, 3), torch.randn(500, generator=generator))


@on(*spread([(2, 0, True), (3, 0, False), (2, 1, True), (3, 1, True), (4, 2, True)], 0))
def test_batches_of_many_thousand_ids_train(job):
    tables, optimizers = job.start(job.tables(SPECS[:3]))
    batches = [workload.join([large_batch(rank, index) for rank in job.parts]) for index in range(4)]
    for batch in job.loop(tables, batches):
        pooled = tables(batch.features).values()
        job.note_own(pooled)
        job.loss(0.1 * (pooled - batch.labels[:, None])).backward()
        step(optimizers)
    job.note_state(tables, optimizers)


def train_plainly(job):
    model, optimizers = job.start(Model(job.tables(is_weighted=True)), "Adam")
    for index, batch in enumerate(job.loop(model, job.batches(6, samples=lambda rank, step: 20 + rank))):
        job.forward(model, batch).backward()
        time.sleep(0.005 * (index % 2))  # so that owners finish their idle work in some steps, not in all
        step(optimizers)
    job.note_state(model, optimizers)
    return hb.stats(model)["prefetched_lookups"]


@pytest.mark.parametrize(
    "plain",
    [
        Job(2),
        Job(3, exchange="pooled"),
        Job(4, exchange="rows", bucketing="modulo"),
        Job(2, 1, exchange="pooled", remote=tuple(NAMES)),
        Job(3, 1, exchange="rows"),
        Job(4, 2, exchange="pooled"),
        Job(4, 1),
    ],
    ids=str,
)
def test_prefetch_and_the_schedule_change_no_bit(worlds, plain):
    plain = replace(plain, dependency_free_prefetch=False, fine_grained_updates=False)
    expected = worlds.run(train_plainly, plain)
    switches = itertools.product([True, False], repeat=2) if plain.memory_ranks else [(True, True)]
    for depth, (early, fine) in zip(itertools.cycle([2, 1, 3]), switches):
        job = replace(
            plain, prefetch=True, depth=depth, dependency_free_prefetch=early, fine_grained_updates=fine
        )
        for (*notes, prefetched), (*plain_notes, _) in zip(
            worlds.run(train_plainly, job), expected, strict=True
        ):
            assert_same(notes, plain_notes)
            assert prefetched >= 5


def resume(job, saved, first, optimizer):
    model, optimizers = job.start(optimizer=optimizer)
    if saved is not None:
        job.train(model, optimizers, job.batches(1, first=9))  # rows that loading must replace
        model.load_state_dict(saved[0])
        optimizers[0].load_state_dict(saved[1])
    job.note_state(model, optimizers)
    job.train(model, optimizers, job.batches(2, first))
    job.note_state(model, optimizers)


@pytest.mark.parametrize("optimizer", ["Adam", "RowwiseAdagrad"])
def test_state_moves_between_world_sizes(worlds, optimizer):
    chain = [
        Job(4),
        Job(1),
        Job(3, 1, prefetch=True),
        Job(2, bucketing="table"),
        Job(4, 2, bucketing="modulo"),
    ]
    saved = None
    for index, job in enumerate(chain):
        arguments = {"saved": saved, "first": 2 * index, "optimizer": optimizer}
        outcomes = worlds.run(resume, job, **arguments)
        loaded, trained = outcomes[-1][0]
        if saved is not None:
            assert_same(loaded, saved)
        alone = replace(job, shared_notes=[], own_notes=[])
        if saved is not None:
            resume(alone, **arguments)
            assert_same(trained, alone.shared_notes[1], TOLERANCE)
        saved = trained
