"""The model computes what DLRM is defined to compute."""

from itertools import combinations

import pytest
import torch

import hashbag as hb
from hashbag.models import DLRM
from hashbag.models.interaction import DotInteraction


def collection(*configs):
    return hb.EmbeddingBagCollection(tables=list(configs), seed=0)


def test_logits_and_gradients_equal_those_of_pairwise_dot_products():
    torch.manual_seed(0)
    wide = {"embedding_dim": 4, "weight_init_min": -1.0, "weight_init_max": 1.0}
    tables = collection(
        hb.EmbeddingBagConfig(name="user", **wide),
        hb.EmbeddingBagConfig(name="item", feature_names=["item", "history"], **wide),
    )
    model = DLRM(tables, dense_features=3, bottom=[8], top=[8])
    optimizer = hb.optim.SGD(model, lr=1.0)
    dense, ids = torch.randn(5, 3), torch.arange(15)
    lengths = torch.ones(15, dtype=torch.int32)
    sparse = hb.KeyedJaggedTensor(keys=["user", "item", "history"], values=ids, lengths=lengths)

    rows = tables(sparse).values().detach().clone().requires_grad_()
    vectors = [model.bottom(dense), *rows.split(4, dim=1)]
    products = [(a * b).sum(1, keepdim=True) for a, b in combinations(vectors, 2)]
    expected = model.top(torch.cat([vectors[0], *products], dim=1))[:, 0]
    row_grad, weight_grad = torch.autograd.grad(expected.sum(), [rows, model.bottom[0].weight])

    logits = model(dense, sparse)
    logits.sum().backward()
    optimizer.step()
    torch.testing.assert_close(logits, expected)
    torch.testing.assert_close(model.bottom[0].weight.grad, weight_grad)
    torch.testing.assert_close(tables.table("user").read(ids[:5]), (rows - row_grad)[:, :4])


def test_tables_of_different_dimensions_are_refused():
    tables = collection(*(hb.EmbeddingBagConfig(name=f"t{dim}", embedding_dim=dim) for dim in (4, 8)))
    with pytest.raises(ValueError, match=r"one dimension, but they have \[4, 8\]"):
        DLRM(tables, dense_features=3)


def test_the_interaction_gives_a_gradient_under_autocast():
    vectors = torch.tensor([[[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]], requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        products = DotInteraction(3)(vectors)
    products.sum().backward()
    assert products.tolist() == [[11, 17, 39]]
    assert vectors.grad.tolist() == [[[8, 10], [6, 8], [4, 6]]]  # The sum of the other two vectors.
