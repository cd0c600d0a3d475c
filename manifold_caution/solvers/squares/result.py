"""What `least_squares` returns."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from ..._settings import step_settings
from ...problems.squares.objective import SumOfSquares
from ..result import Result


@dataclass(repr=False, eq=False)
class LeastSquaresResult(Result):
    """A `Result` with SciPy's fields for least squares.

    Attributes:
        fun: The residuals at `x`, in the form in which `fun` returns them.
        cost: Half the sum of their losses.
    """

    cost: float = np.nan
    _grad: Any = None

    _COST = "cost"
    _LAZY = ("grad", "jac", "history")

    @classmethod
    def of(cls, objective: Any, outcome: Any, *rest: Any) -> "LeastSquaresResult":
        result: Any = super().of(objective, outcome, *rest)
        result.cost, result._grad = result.fun, result._jac
        result.fun = objective.form.to_user(objective.residuals(outcome.x))
        result._jac = partial(_jacobian, objective, outcome.x)
        return result

    @property
    def grad(self) -> Any:
        """The Euclidean gradient of the cost, in the form of `x`."""
        return self._lazily("_grad")

    @property
    def jac(self) -> Any:
        """The residuals' Jacobian, as a NumPy array, a SciPy sparse array or an operator.

        It has a row for each real entry of the residuals, and a column for each of `x`. The loss
        is not in it. On a manifold, only its products with tangent vectors mean anything.
        """
        return self._lazily("_jac")

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        # An operator calls `fun`, which may not pickle.
        return state | {"_jac": None} if callable(state["_jac"]) else state


def _jacobian(objective: SumOfSquares, x: Tensor) -> Any:
    with step_settings(), np.errstate(all="ignore"):
        return objective.linearize(x).ambient_jacobian()
