"""The split, the windows and the shuffle lose and repeat no sample, however the source is chunked."""

from dataclasses import dataclass

import numpy as np
import pytest

from hashbag.data import batches as module
from hashbag.data.batches import Split, batches
from hashbag.data.samples import Samples, Schema
from hashbag.data.synthetic import SyntheticClicks
from tests.trainer.criteo_rows import gather


@dataclass
class Numbered:
    """Every value of sample n can be told from n."""

    count: int
    chunk: int
    schema = Schema(dense=("x",), sparse=("a", "b"))

    def chunks(self):
        n = np.arange(self.count)
        whole = Samples(n.astype(np.float32), n[:, None].astype(np.float32), np.stack([n, -n], axis=1))
        for first in range(0, self.count, self.chunk):
            yield whole[first : first + self.chunk], min(1, (first + self.chunk) / self.count)


@pytest.fixture(autouse=True)
def _small_windows(monkeypatch):
    monkeypatch.setattr(module, "WINDOW_SAMPLES", 100)


def shuffled(source, seed):
    return [batch.labels.tolist() for batch, _ in batches(source, 16, np.random.default_rng(seed))]


def test_the_split_is_a_partition_of_the_asked_size_whatever_the_chunks():
    held_out = gather(Split(Numbered(10_000, 37), 0.2, True)).labels.tolist()
    training = gather(Split(Numbered(10_000, 4096), 0.2, False)).labels.tolist()
    assert sorted(held_out + training) == list(range(10_000))
    assert len(held_out) == pytest.approx(2000, abs=120)  # Three standard deviations.


@pytest.mark.parametrize("count", [1, 99, 100, 101, 350])
def test_each_sample_comes_once_with_its_own_features(count):
    passed = list(batches(Numbered(count, 33), 16, np.random.default_rng(0)))
    assert sorted(n for batch, _ in passed for n in batch.labels.tolist()) == list(range(count))
    for batch, _ in passed:
        assert len(batch.labels) <= 16
        assert batch.dense[:, 0].tolist() == batch.sparse["a"].values().tolist() == batch.labels.tolist()
        assert batch.sparse["b"].values().tolist() == (-batch.labels).tolist()
    progress = [done for _, done in passed]
    assert progress == sorted(progress)
    assert progress[-1] == pytest.approx(1)


def test_the_order_depends_on_the_seed_and_not_on_the_chunks():
    assert shuffled(Numbered(350, 7), seed=1) == shuffled(Numbered(350, 260), seed=1)
    assert shuffled(Numbered(350, 7), seed=1) != shuffled(Numbered(350, 7), seed=2)


@pytest.mark.parametrize(("count", "shares"), [(1, 4), (3, 4), (101, 2), (350, 3)])
def test_the_shares_of_a_step_make_up_the_batch_of_one_reader(count, shares):
    readers = [batches(Numbered(count, 33), 16, np.random.default_rng(1), n, shares) for n in range(shares)]
    for whole, *step in zip(shuffled(Numbered(count, 33), seed=1), *readers, strict=True):
        parts = [batch.labels.tolist() for batch, _ in step]
        assert [n for part in parts for n in part] == whole
        assert max(map(len, parts)) - min(map(len, parts)) <= 1
        assert {batch.whole_size for batch, _ in step} == {len(whole)}


def test_synthetic_clicks_are_shaped_like_criteos():
    samples = gather(SyntheticClicks(20_000, seed=0))
    assert len(np.unique(samples.ids, axis=0)) == 20_000
    assert 0.1 < samples.labels.mean() < 0.45
    assert len(np.unique(samples.ids[:, 8])) == 3
    assert len(np.unique(samples.ids[:, 2])) > 5000
