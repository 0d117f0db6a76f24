"""Builds a DLRM, trains it on one source and scores it on another."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

import hashbag as hb
from hashbag import _features
from hashbag.data.batches import batches
from hashbag.data.samples import DataError, Schema, Source
from hashbag.models import DLRM
from hashbag.trainer.settings import Settings, TableOptimizer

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


class DivergedError(ArithmeticError):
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


def build_model(schema: Schema, settings: Settings) -> DLRM:
    torch.manual_seed(settings.seed)
    configs = [hb.EmbeddingBagConfig(name=name, embedding_dim=settings.dim) for name in schema.sparse]
    return DLRM(hb.EmbeddingBagCollection(tables=configs, seed=settings.seed), len(schema.dense))


def count_rows(model: DLRM) -> int:
    return sum(len(model.tables.table(config.name)) for config in model.tables.embedding_bag_configs())


def train(model: DLRM, source: Source, settings: Settings, on_progress: OnProgress) -> Training:
    table_optimizer, table_lr = _OPTIMIZERS_AND_RATES[settings.optimizer]
    optimizers = (
        table_optimizer(model, lr=table_lr if settings.table_lr is None else settings.table_lr),
        # Adagrad's steps shrink by themselves, where a schedule would need the length of the stream.
        torch.optim.Adagrad(model.parameters(), lr=settings.dense_lr, fused=True),
    )
    shuffle = np.random.default_rng(settings.seed)
    model.train()
    samples, start = 0, time.perf_counter()
    for epoch in range(1, settings.epochs + 1):
        for batch, done in batches(source, settings.batch_size, shuffle):
            loss = binary_cross_entropy_with_logits(model(batch.dense, batch.sparse), batch.labels)
            if not math.isfinite(loss.item()):
                raise DivergedError(f"after {samples:,} samples")
            loss.backward()
            for optimizer in optimizers:
                optimizer.step()
            for optimizer in optimizers:
                optimizer.zero_grad()
            samples += len(batch.labels)
            on_progress(f"Epoch {epoch}/{settings.epochs}", done)
        if samples == 0:
            raise DataError("every row was held out, which leaves none to train on; lower --eval-fraction")
    return Training(samples // settings.epochs, samples / (time.perf_counter() - start))


@torch.no_grad()
def evaluate(model: DLRM, source: Source, on_progress: OnProgress) -> Scores:
    model.eval()
    # Growing buffers: thousands of small arrays kept among the activations would fragment the heap.
    logit_bytes, label_bytes = bytearray(), bytearray()
    for batch, done in batches(source, _EVAL_BATCH_SIZE):
        logit_bytes += model(batch.dense, batch.sparse).numpy().tobytes()
        label_bytes += batch.labels.numpy().tobytes()
        on_progress("Evaluating", done)
    logits, labels = np.frombuffer(logit_bytes, np.float32), np.frombuffer(label_bytes, np.float32)
    if not np.isfinite(logits).all():
        raise DivergedError("in evaluation")
    return Scores(len(labels), _features.auc(logits, labels), _features.log_loss(logits, labels))
