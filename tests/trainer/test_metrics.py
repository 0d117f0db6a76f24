"""AUC and log loss agree with their definitions."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hashbag import _features

# Small whole numbers make ties common.
SCORED = st.lists(
    st.tuples(st.integers(-2, 2).map(float) | st.floats(-200, 200, width=32), st.booleans()), min_size=1
)


def columns(scored):
    return tuple(np.array(column, np.float32) for column in zip(*scored, strict=True))


@settings(derandomize=True, deadline=None)
@given(SCORED)
def test_auc_is_the_share_of_pairs_in_the_right_order(scored):
    points = [(p > n) + (p == n) / 2 for p, yes in scored if yes for n, other in scored if not other]
    assert _features.auc(*columns(scored)) == (sum(points) / len(points) if points else None)


@settings(derandomize=True, deadline=None)
@given(SCORED)
def test_log_loss_equals_torchs_in_float64(scored):
    logits, labels = (torch.from_numpy(column).double() for column in columns(scored))
    expected = torch.nn.functional.binary_cross_entropy_with_logits(logits, labels).item()
    assert _features.log_loss(*columns(scored)) == pytest.approx(expected)


def test_auc_counts_more_pairs_than_fit_32_bits():
    scores = np.arange(200_000, dtype=np.float32)
    # The k-th of n positives beats k negatives: n(n + 1)/2 of n^2 pairs.
    assert _features.auc(scores, scores % 2) == 100_001 / 200_000
