"""The built-in source: seeded clicks of Criteo's shape, with a planted signal."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from hashbag import _features
from hashbag.data.criteo import CRITEO
from hashbag.data.samples import Chunk, Samples

_CHUNK_SAMPLES = 1 << 14


@dataclass(frozen=True)
class SyntheticClicks:
    count: int
    seed: int
    schema = CRITEO

    def chunks(self) -> Iterator[Chunk]:
        for first in range(0, self.count, _CHUNK_SAMPLES):
            out = Samples.empty(min(_CHUNK_SAMPLES, self.count - first), self.schema)
            threads = torch.get_num_threads()
            _features.generate_clicks(self.seed, first, out.labels, out.dense, out.ids, threads)
            yield out, (first + len(out)) / self.count
