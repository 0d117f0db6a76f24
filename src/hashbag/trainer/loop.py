"""Builds a DLRM, trains it on one source and scores it on another."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

import hashbag as hb
from hashbag import _features
from hashbag.data.batches import Batch, batches
from hashbag.data.samples import DataError, Schema, Source
from hashbag.models import DLRM
from hashbag.trainer.devices import choose_device
from hashbag.trainer.failure import Failure
from hashbag.trainer.saving import Saver
from hashbag.trainer.settings import Output, Settings, TableOptimizer
from hashbag.trainer.team import Team

OnProgress = Callable[[str, float], None]
"""Is told the name of the current pass and the fraction of it that is done."""

_EVAL_BATCH_SIZE = 2048
_OPTIMIZERS_AND_RATES: dict[TableOptimizer, tuple[Callable[..., torch.optim.Optimizer], float]] = {
    TableOptimizer.SGD: (hb.optim.SGD, 1.0),
    TableOptimizer.ADAGRAD: (hb.optim.Adagrad, 0.02),
    TableOptimizer.ROWWISE_ADAGRAD: (hb.optim.RowwiseAdagrad, 0.02),
    TableOptimizer.ADAM: (hb.optim.Adam, 0.003),
    TableOptimizer.ROWWISE_ADAM: (hb.optim.RowwiseAdam, 0.003),
}


class DivergedError(Failure):
    """The model's output is no longer finite."""

    def __init__(self, when: str) -> None:
        super().__init__(f"the loss became NaN or infinite {when}; lower the learning rates")


@dataclass(frozen=True)
class Training:
    samples: int
    """In one epoch."""
    samples_per_s: float
    """Over all epochs, reading included."""


@dataclass(frozen=True)
class Scores:
    samples: int = 0
    auc: float | None = None
    log_loss: float | None = None


def build_model(schema: Schema, settings: Settings, team: Team) -> DLRM:
    torch.manual_seed(settings.seed)
    common = hb.EmbeddingBagConfig(
        embedding_dim=settings.dim,
        data_type=hb.DataType[settings.dtype.name],
        admit_after=settings.admit_after,
        max_rows=settings.max_rows,
        evict=settings.evict,
        ttl_steps=settings.ttl_steps,
        placement="remote" if team.memory_ranks else settings.placement,
    )
    configs = [replace(common, name=name) for name in schema.sparse]
    device = choose_device(settings.device, team)
    try:
        tables = hb.EmbeddingBagCollection(
            configs, device=device, seed=settings.seed, cache_bytes=settings.cache_bytes
        )
    except (OSError, ValueError) as error:
        raise Failure(str(error)) from error
    model = DLRM(tables, len(schema.dense)).to(device)
    return hb.distribute(model, team.memory_ranks) if team.size > 1 else model


def table_optimizer(model: DLRM, settings: Settings) -> torch.optim.Optimizer:
    optimizer, default_lr = _OPTIMIZERS_AND_RATES[settings.optimizer]
    return optimizer(model, lr=default_lr if settings.table_lr is None else settings.table_lr)


def train(
    model: DLRM, source: Source, settings: Settings, output: Output, team: Team, on_progress: OnProgress
) -> Training:
    optimizers = (
        table_optimizer(model, settings),
        # Adagrad's steps shrink by themselves, where a schedule would need the length of the stream.
        torch.optim.Adagrad(
            model.parameters(), lr=settings.dense_lr, fused=model.tables.device.type == "cpu" or None
        ),
    )
    saver = Saver(output, model, optimizers, source.schema, settings)
    shuffle = np.random.default_rng(settings.seed)
    model.train()
    samples, start = 0, time.perf_counter()
    for epoch in range(1, settings.epochs + 1):
        shares = batches(source, settings.batch_size, shuffle, team.rank, team.trainers)
        for batch, done in _ahead(model, shares, team):
            loss = _share_of_loss(model(batch.dense, batch.sparse), batch, team.trainers)
            if not math.isfinite(loss.item()):
                raise DivergedError(f"after {samples:,} samples")
            loss.backward()
            for optimizer in optimizers:
                optimizer.step()
            for optimizer in optimizers:
                optimizer.zero_grad()
            samples += batch.whole_size
            saver.after_step(epoch, samples)
            on_progress(f"Epoch {epoch}/{settings.epochs}", done)
        if samples == 0:
            raise DataError("every row was held out, which leaves none to train on; lower --eval-fraction")
    seconds = time.perf_counter() - start
    saver.finish(settings.epochs, samples)
    return Training(samples // settings.epochs, samples / seconds)


def _ahead(model: DLRM, shares: Iterator[tuple[Batch, float]], team: Team) -> Iterator[tuple[Batch, float]]:
    if model.tables.device.type != "cpu":
        return hb.prefetch(model, shares, device=model.tables.device)
    # One process has no exchange to hide, and the pipeline's threads only take cores from the MLPs.
    return hb.prefetch(model, shares) if team.size > 1 else shares


def _share_of_loss(logits: torch.Tensor, batch: Batch, trainers: int) -> torch.Tensor:
    """Averaged over the trainers, this is the mean loss of the whole batch, however unequal their shares."""
    size = len(batch.labels)
    # The mean of an empty share would be NaN.
    mean = binary_cross_entropy_with_logits(logits, batch.labels, reduction="mean" if size else "sum")
    return mean * (size * trainers / batch.whole_size)


@torch.no_grad()
def evaluate(model: DLRM, source: Source, team: Team, on_progress: OnProgress) -> Scores:
    """The rank that reports gets the scores of all rows, and the other trainers those of none."""
    model.eval()
    # Growing buffers: thousands of small arrays kept among the activations would fragment the heap.
    logit_bytes, label_bytes = bytearray(), bytearray()
    shares = batches(source, _EVAL_BATCH_SIZE * team.trainers, None, team.rank, team.trainers)
    for batch, done in _ahead(model, shares, team):
        logit_bytes += model(batch.dense, batch.sparse).cpu().numpy().tobytes()
        label_bytes += batch.labels.cpu().numpy().tobytes()
        on_progress("Evaluating", done)
    logits, labels = (team.collect(np.frombuffer(own, np.float32)) for own in (logit_bytes, label_bytes))
    if not np.isfinite(logits).all():
        raise DivergedError("in evaluation")
    return Scores(len(labels), _features.auc(logits, labels), _features.log_loss(logits, labels))
