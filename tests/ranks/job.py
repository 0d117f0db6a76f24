"""What lets one function run unchanged on every rank of a world, and on one process with the joined batch."""

import contextlib
import copy
import itertools
from dataclasses import dataclass, field, replace

import pytest
import torch
import torch.distributed as dist

import hashbag as hb
from tests.ranks import workload
from tests.support import assert_same

TOLERANCE = 1e-5


class _Served(BaseException):
    """Ends the function on a memory rank, once the trainers have dismissed it."""


@dataclass
class Job:
    ranks: int
    memory_ranks: int = 0
    prefetch: bool = False
    depth: int = 2
    bucketing: str = "hash"
    exchange: str = "auto"
    remote: tuple[str, ...] = ("item", "bucket")
    dependency_free_prefetch: bool = True
    fine_grained_updates: bool = True

    rank: int | None = None  # None in the one-process run
    model: torch.nn.Module | None = None
    shared_notes: list = field(default_factory=list)
    own_notes: list = field(default_factory=list)

    def __str__(self):
        words = [f"{self.trainers}+{self.memory_ranks}", self.bucketing, self.exchange]
        words += [f"prefetch{self.depth}"] * self.prefetch
        if self.memory_ranks:
            words += ["+".join(self.remote)]
            words += ["early"] * self.dependency_free_prefetch + ["fine"] * self.fine_grained_updates
        return "-".join(words)

    @property
    def trainers(self):
        return self.ranks - self.memory_ranks

    @property
    def parts(self):
        """The trainers whose data this process works on."""
        return range(self.trainers) if self.rank is None else [self.rank]

    @property
    def last(self):
        """Whether this is the last trainer, which is the odd one out in many tests."""
        return self.rank == self.trainers - 1

    def is_remote(self, name):
        return self.rank is not None and self.memory_ranks > 0 and name in self.remote

    def placement(self, name):
        return {"placement": "remote"} if self.is_remote(name) else {}

    def tables(self, specs=workload.SPECS, is_weighted=False, **fields):
        """The workload's collection. `item={"max_rows": 3}` adds to that table's config."""
        configs = [workload.config(s, **self.placement(s.name), **fields.get(s.name, {})) for s in specs]
        return hb.EmbeddingBagCollection(configs, is_weighted, seed=workload.SEED)

    def distribute(self, model, **options):
        if self.rank is not None:
            options = {"bucketing": self.bucketing, "exchange": self.exchange} | options
            model = self.model = hb.distribute(model, self.memory_ranks, **options)
        return model

    def serve(self, optimizers):
        """Only trainers come back from this."""
        if self.rank is not None and self.rank >= self.trainers:
            hb.serve(
                self.model,
                optimizers,
                dependency_free_prefetch=self.dependency_free_prefetch,
                fine_grained_updates=self.fine_grained_updates,
            )
            raise _Served
        return optimizers

    def start(self, model=None, optimizer="RowwiseAdagrad", **options):
        """The distributed model and its two optimizers."""
        model = self.distribute(workload.Model(self.tables()) if model is None else model)
        return model, self.serve(workload.optimizers(model, optimizer, **options))

    def batch(self, step, samples=lambda rank, step: workload.SAMPLES):
        return workload.join([workload.make_batch(rank, step, samples(rank, step)) for rank in self.parts])

    def batches(self, count=4, first=0, **options):
        return [self.batch(step, **options) for step in range(first, first + count)]

    def loop(self, model, batches):
        if self.prefetch and self.rank is not None:
            return hb.prefetch(model, batches, self.depth)
        return batches

    def loss(self, errors):
        """Each trainer divides by one constant, so their average is the joined loss at any batch sizes."""
        return errors.square().sum() / (workload.SAMPLES * len(self.parts))

    def forward(self, model, batch):
        predictions = model(batch)
        self.note_own(predictions)
        return self.loss(predictions - batch.labels)

    def train(self, model, optimizers, batches):
        for batch in self.loop(model, batches):
            self.forward(model, batch).backward()
            workload.step(optimizers)

    def no_sync(self, model):
        return contextlib.nullcontext() if self.rank is None else model.no_sync()

    def gather(self, value):
        """Every trainer's value."""
        values = [None] * self.trainers
        dist.all_gather_object(values, value, group=hb.trainer_group())
        return values

    def note(self, value):
        """Records a value that every trainer must have in common with the one-process run."""
        self.shared_notes.append(copy.deepcopy(value))

    def note_state(self, model, optimizers):
        self.note(state(model, optimizers))

    def note_own(self, *tensors):
        """Records tensors that, joined over the trainers, must be those of the one-process run."""
        self.own_notes += [tensor.detach().clone() for tensor in tensors]


def state(model, optimizers):
    return copy.deepcopy([dict(model.state_dict()), *(optimizer.state_dict() for optimizer in optimizers)])


def play(function, job, arguments):
    """Runs `function` as this rank. Gives a trainer's shared notes, own notes and result."""
    job = replace(job, rank=dist.get_rank())
    torch.manual_seed(job.rank)
    try:
        result = function(job, **arguments)
    except _Served:
        return None
    if job.model is not None:
        hb.dismiss(job.model)
    return job.shared_notes, job.own_notes, result


def assert_agrees_with_one_process(outcomes, function, job, arguments):
    alone = replace(job, shared_notes=[], own_notes=[])
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        function(alone, **arguments)
    shared, own, _ = zip(*outcomes, strict=True)
    assert_same([torch.cat(parts) for parts in zip(*own, strict=True)], alone.own_notes, TOLERANCE)
    assert_same(shared[0], alone.shared_notes, TOLERANCE)
    for notes in shared[1:]:
        assert_same(notes, shared[0])


def on(*jobs):
    """Runs the test on every rank of each job. What it notes is compared with a run on one process."""
    return pytest.mark.parametrize("job", jobs, ids=str)


def spread(worlds, turn):
    """A job for each (ranks, memory ranks, prefetch). Over successive turns, each meets every option."""
    exchanges = list(itertools.product(["hash", "modulo", "table"], ["auto", "rows", "pooled"]))
    remotes = [("item", "bucket"), ("user", "tag"), tuple(workload.NAMES), ("item",), ("user", "bucket")]
    jobs = []
    for index, world in enumerate(worlds):
        pick = turn + index
        jobs.append(
            Job(
                *world,
                (2, 1, 3)[pick // 2 % 3],
                *exchanges[(turn + 4 * index) % 9],
                remotes[pick % 5],
                *[(True, True), (True, False), (False, True), (True, True), (False, False)][pick * 3 % 7 % 5],
            )
        )
    return jobs
