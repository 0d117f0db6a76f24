"""Trains the engine and the oracle side by side, comparing outputs, gradients and rows as they go."""

from dataclasses import asdict

import torch

import hashbag as hb
from tests.oracle import Oracle
from tests.support import initial_rows

OPTIONS = {"SGD": (), "Adagrad": ("eps", "initial_accumulator_value"), "Adam": ("eps", "betas")}


def build(specs, rule, kind="pooled"):
    """`kind` is "pooled", "weighted", "unpooled" (of a bag collection) or "sequence"."""
    fields = [
        {"name": s.name, "embedding_dim": s.dim, "feature_names": list(s.features), "hash_size": s.hash_size}
        for s in specs
    ]
    if kind == "sequence":
        tables = hb.EmbeddingCollection(tables=[hb.EmbeddingConfig(**f) for f in fields], seed=0)
    else:
        configs = [hb.EmbeddingBagConfig(**f, pooling=s.pooling) for f, s in zip(fields, specs, strict=True)]
        tables = hb.EmbeddingBagCollection(tables=configs, is_weighted=kind == "weighted", seed=0)
    wanted = ("lr", "weight_decay", *OPTIONS[rule.name.removeprefix("Rowwise")])
    options = {key: value for key, value in asdict(rule).items() if key in wanted and value is not None}
    return tables, getattr(hb.optim, rule.name)(tables, **options)


def _initial_rows(spec, ids):
    return initial_rows(ids, spec.dim, name=spec.name, hash_size=spec.hash_size)


class Comparison:
    def __init__(self, specs, rule, universe, kind="pooled", tolerance=2e-5):
        self.tables, self.optimizer = build(specs, rule, kind)
        self.oracle = Oracle(specs, rule, universe, _initial_rows)
        self.kind, self.tolerance, self.steps = kind, tolerance, 0
        self.generator = torch.Generator().manual_seed(0)

    def lookup(self, keys, values, lengths, as_offsets=False):
        """Compares one lookup and, in training mode, runs its backward."""
        training, pooled = self.tables.training, self.kind in ("pooled", "weighted")
        weights = exact_weights = None
        if self.kind == "weighted":
            weights = (torch.rand(len(values), generator=self.generator) + 0.5).requires_grad_(training)
            exact_weights = weights.detach().double().requires_grad_(training)
        offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0, dtype=lengths.dtype)])
        bags = {"offsets": offsets} if as_offsets else {"lengths": lengths}
        features = hb.KeyedJaggedTensor(keys, values, weights, **bags)

        result = self.tables.unpooled(features) if self.kind == "unpooled" else self.tables(features)
        actual = result.to_dict() if pooled else {name: jagged.values() for name, jagged in result.items()}
        expected = self.oracle.lookup(keys, values, lengths, exact_weights, pooled, training)
        assert list(actual) == list(expected)
        for name in expected:
            self._compare(actual[name], expected[name], f"output {name}")
        if not training:
            return
        gradients = [self._gradient(output) for output in expected.values()]
        torch.autograd.backward(list(actual.values()), gradients)
        torch.autograd.backward(list(expected.values()), [gradient.double() for gradient in gradients])
        if weights is not None:
            self._compare(weights.grad, exact_weights.grad, "gradient of the weights")

    def step(self):
        self.optimizer.step()
        self.oracle.step()
        self.steps += 1
        for name, expected in self.oracle.tables.items():
            table = self.tables.table(name)
            assert torch.equal(table.ids(), expected.ids[expected.exists])
            self._compare(table.read(expected.ids), expected.read(expected.ids, False), f"table {name}")

    def _gradient(self, output):
        # Within a step, a column has one sign. A sum that cancelled would leave only rounding error, which
        # Adagrad and Adam scale up to a full step.
        signs = torch.where((torch.arange(output.shape[1]) + self.steps) % 3 == 0, -1.0, 1.0)
        return (torch.rand(output.shape, generator=self.generator) + 0.1) * signs

    def _compare(self, actual, expected, what):
        assert actual.dtype == torch.float32
        scale = float(expected.detach().abs().max()) if expected.numel() else 0.0
        torch.testing.assert_close(
            actual.detach().double(),
            expected.detach(),
            rtol=0,
            atol=self.tolerance * (scale + 0.05),
            msg=lambda details: f"{what} after {self.steps} steps: {details}",
        )
