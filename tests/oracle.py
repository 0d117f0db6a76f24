"""Lookup and update in float64 and plain torch. Autograd derives the gradients; nothing is fused."""

from collections import Counter
from dataclasses import dataclass
from itertools import accumulate

import torch


@dataclass(frozen=True)
class Spec:
    name: str
    dim: int
    features: tuple[str, ...]
    pooling: str = "sum"
    hash_size: int | None = None


@dataclass(frozen=True)
class Rule:
    name: str
    lr: float
    weight_decay: float = 0.0
    eps: float | None = None
    betas: tuple[float, float] = (0.9, 0.999)
    initial_accumulator_value: float = 0.0

    def apply(self, w, m, v, g, t):
        """The new weights, first moments and second moments (or sums of squares) of some rows."""
        squares = g.square().mean(1, keepdim=True) if self.name.startswith("Rowwise") else g.square()
        if self.name.endswith("Adagrad"):
            v = v + squares
            g = g / (v.sqrt() + (1e-10 if self.eps is None else self.eps))
        elif self.name.endswith("Adam"):
            beta1, beta2 = self.betas
            m = beta1 * m + (1 - beta1) * g
            v = beta2 * v + (1 - beta2) * squares
            g = m / (1 - beta1**t) / ((v / (1 - beta2**t)).sqrt() + (1e-8 if self.eps is None else self.eps))
        return w * (1 - self.lr * self.weight_decay) - self.lr * g, m, v


class Table:
    """A dense matrix with a row for every id that the test will use, and a note of which ones exist."""

    def __init__(self, spec, rule, universe, initial_rows):
        self.spec, self.rule, self.steps = spec, rule, 0
        self.ids = torch.arange(spec.hash_size) if spec.hash_size else universe.unique()
        self.weight = initial_rows(spec, self.ids).double().requires_grad_()
        self.m = torch.zeros_like(self.weight)
        self.v = torch.full_like(self.weight, rule.initial_accumulator_value)
        self.exists = torch.full(self.ids.shape, spec.hash_size is not None)
        self.touched = torch.zeros_like(self.exists)

    def read(self, ids, training):
        rows = ids % self.spec.hash_size if self.spec.hash_size else torch.searchsorted(self.ids, ids)
        if not training:
            return self.weight.detach()[rows] * self.exists[rows, None]
        self.touched[rows] = True
        return self.weight.index_select(0, rows)

    @torch.no_grad()
    def step(self):
        self.steps += 1
        rows = self.touched
        self.weight[rows], self.m[rows], self.v[rows] = self.rule.apply(
            self.weight[rows], self.m[rows], self.v[rows], self.weight.grad[rows], self.steps
        )
        self.exists |= rows
        self.touched, self.weight.grad = torch.zeros_like(rows), None


class Oracle:
    """A collection with its optimizer. Every training lookup must be followed by its backward."""

    def __init__(self, specs, rule, universe, initial_rows):
        self.tables = {spec.name: Table(spec, rule, universe, initial_rows) for spec in specs}

    def lookup(self, keys, values, lengths, weights=None, pooled=True, training=True):
        """A tensor for each output name, in output order."""
        lengths = lengths.long().view(len(keys), len(lengths) // len(keys))
        starts = [0, *accumulate(lengths.sum(1).tolist())]
        uses = Counter(feature for table in self.tables.values() for feature in table.spec.features)
        outputs = {}
        for name, table in self.tables.items():
            for feature in table.spec.features:
                key = keys.index(feature)
                span = slice(starts[key], starts[key + 1])
                rows = table.read(values[span], training)
                if pooled:
                    rows = rows if weights is None else rows * weights[span, None]
                    rows = _pool(rows, lengths[key], table.spec.pooling)
                outputs[feature if uses[feature] == 1 else f"{feature}@{name}"] = rows
        return outputs

    def step(self):
        for table in self.tables.values():
            table.step()


def _pool(rows, lengths, pooling):
    sums = rows.new_zeros(len(lengths), rows.shape[1]).index_add(0, torch.repeat_interleave(lengths), rows)
    return sums / lengths.clamp(min=1)[:, None] if pooling == "mean" else sums
