"""Optimizers for hashbag's tables, and gradient clipping that includes them."""

from hashbag.optim.algorithms import SGD, Adagrad, Adam, RowwiseAdagrad, RowwiseAdam
from hashbag.optim.base import TableOptimizer
from hashbag.optim.clip import clip_grad_norm_

__all__ = ["SGD", "Adagrad", "Adam", "RowwiseAdagrad", "RowwiseAdam", "TableOptimizer", "clip_grad_norm_"]
