"""The five optimizers. Their rules are in cpp/hashbag/core/rules.h; their defaults are torch's."""

from collections.abc import Iterable

from torch.nn import Module

from hashbag._engine import Algorithm
from hashbag.optim.base import TableOptimizer
from hashbag.optim.state import StateLayout


class SGD(TableOptimizer):
    """`w -= lr * g`"""

    _algorithm = Algorithm.SGD
    _layout = StateLayout()

    def __init__(
        self, model: Module, lr: float = 1e-3, *, weight_decay: float = 0, tables: Iterable[str] | None = None
    ) -> None:
        super().__init__(model, tables, {"lr": lr, "weight_decay": weight_decay})


class _Adagrad(TableOptimizer):
    def __init__(
        self,
        model: Module,
        lr: float = 1e-2,
        *,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        tables: Iterable[str] | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "initial_accumulator_value": initial_accumulator_value,
            "eps": eps,
        }
        super().__init__(model, tables, defaults)


class Adagrad(_Adagrad):
    """`s += g * g; w -= lr * g / (sqrt(s) + eps)`"""

    _algorithm = Algorithm.ADAGRAD
    _layout = StateLayout(per_value=("sum",))


class RowwiseAdagrad(_Adagrad):
    """Adagrad with one `s += mean(g * g)` for each row."""

    _algorithm = Algorithm.ROWWISE_ADAGRAD
    _layout = StateLayout(per_row=("sum",))


class _Adam(TableOptimizer):
    def __init__(
        self,
        model: Module,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        tables: Iterable[str] | None = None,
    ) -> None:
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers from 0 to below 1, but are {betas}")
        super().__init__(
            model, tables, {"lr": lr, "betas": tuple(betas), "eps": eps, "weight_decay": weight_decay}
        )


class Adam(_Adam):
    """Adam on the rows that a step touches, with bias correction by the optimizer's step count."""

    _algorithm = Algorithm.ADAM
    _layout = StateLayout(per_value=("exp_avg", "exp_avg_sq"))


class RowwiseAdam(_Adam):
    """Adam with one second moment for each row."""

    _algorithm = Algorithm.ROWWISE_ADAM
    _layout = StateLayout(per_value=("exp_avg",), per_row=("exp_avg_sq",))
