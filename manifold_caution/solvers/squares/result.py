"""What `least_squares` returns."""

import warnings
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._settings import step_settings
from ...problems.squares.cost import SquaresCost
from ..result import Result
from ..status import Status
from .covariance import Uncertainty

_MESSAGES = {
    Status.MAX_ITERATIONS: "Reached maxiter before converging. Go on from this x, or start nearer.",
    Status.STALLED: (
        "No step lowers the cost, but x could not be shown to be a minimum. If the residuals are "
        "too noisy for that, compute them in float64, with a torch function or with jac. Otherwise "
        "try another start."
    ),
    Status.WRONG_GRADIENT: (
        "The derivatives do not match the residuals. With a tensor start, every term must come "
        "from x by torch operations, and not through item(), detach() or NumPy. With differences, "
        "the residuals may be too rough or too noisy: pass jac."
    ),
    Status.NOT_FINITE: (
        "The residuals at x0 are not finite, or their derivatives are not, as those of a square "
        "root are at zero. Start from another point."
    ),
}


@dataclass(repr=False, eq=False)
class LeastSquaresResult(Result):
    """A `Result` with SciPy's fields for least squares, and with the fit's uncertainty.

    Attributes:
        fun: The residuals at `x`, in the form in which `fun` returns them.
        cost: Half the sum of their losses.
    """

    cost: Any = np.nan
    _grad: Any = None
    _jac_sparsity: Any = None

    _COST = "cost"
    _MESSAGES = _MESSAGES
    _LAZY = ("grad", "jac", "jac_sparsity", "history")

    @classmethod
    def of(cls, objective: Any, outcome: Any, *rest: Any) -> "LeastSquaresResult":
        result: Any = super().of(objective, outcome, *rest)
        result.cost, result._grad = result.fun, result._jac
        result.fun = objective.form.to_user(objective.residuals(outcome.x))
        result._jac = partial(_jacobian, objective, outcome.x)
        result._jac_sparsity = partial(objective.sparsity)
        return result

    def _differentiate(self, x: Tensor, cost: Tensor) -> None:
        objective = self._objective
        self.x, self.cost = objective.variables.to_user(x), cost
        output = objective.fun(objective.variables.to_user(x), *objective.args)
        self.fun = objective.form.to_user(objective.form.flatten(output))

    @property
    def grad(self) -> Any:
        """The Euclidean gradient of the cost, in the form of `x`."""
        return self._lazily("_grad")

    @property
    def jac(self) -> Any:
        """The residuals' Jacobian, as a NumPy array, a SciPy sparse array or an operator.

        It has a row for each real entry of the residuals, and a column for each of `x`. The loss
        is not in it. On a manifold, only its products with tangent vectors mean anything. A batch
        has a dense matrix for each problem, as a tensor if `x` is one.
        """
        return self._lazily("_jac")

    @property
    def jac_sparsity(self) -> Any:
        """The Jacobian's pattern, to pass to the next solve, or None if it is dense."""
        return self._lazily("_jac_sparsity")

    # The uncertainty.

    @property
    def _objective(self) -> Any:
        if self._answer is None:
            raise ValueError("A result loses its Jacobian's basis in a pickle. Read stderr first.")
        return self._answer.objective

    @cached_property
    def _uncertainty(self) -> Uncertainty:
        objective = self._objective
        if self.success is False:
            raise ValueError(
                f"The fit ended as {self.status.name}, and has a covariance only at a minimum. "
                f"{self.message}"
            )
        assert self._answer is not None
        x = self._answer.x
        now = objective.total(objective.evaluate(x))
        then = torch.as_tensor(self.cost, dtype=now.dtype, device=x.device)
        rounding = objective.eps * now.new_tensor(self.history.cost[0])
        has_changed = ~((now - then).abs() <= objective.eps**0.25 * then + rounding)
        if (has_changed & torch.as_tensor(self.success, device=x.device)).any():
            raise ValueError(
                "fun no longer returns the residuals of this fit: has something that it reads "
                "changed? Read the uncertainty sooner, as before an optimizer's step."
            )
        return Uncertainty(objective, objective.at_answer(x))

    def _of_successes(self, values: Tensor) -> Tensor:
        """Return values that have an axis of problems as the user's, with NaN for a failure."""
        variables = self._objective.variables
        success = torch.as_tensor(self.success, device=values.device).view(-1)
        values = values.where(success.view(-1, *[1] * (values.ndim - 1)), torch.nan)
        return (values if variables.batch_shape else values[0]).to(variables.given)

    def covariance(self, variable: Any = None, points: Any = None, scaled: bool = True) -> Any:
        """Return the covariance of the entries of `x`, flattened as the columns of `jac` are.

        It is the inverse of JᵀWJ in the tangent space, where W has the loss's weights. Under a free
        gauge it is the pseudoinverse, with a warning if the gauge moves a chosen entry. A batch has
        a matrix for each problem.

        Args:
            variable: The key or position of one variable. By default all are taken, in order.
            points: An index or indices along the first axis of each of those variables, after any
                axis of problems. It takes one sparse solve for each chosen entry.
            scaled: Whether to estimate the residuals' variance from the fit, as `curve_fit` does.
                Pass False if you have divided each residual by its standard deviation.
        """
        variables = self._objective.variables
        entries = variables.entries(variable, points)
        with step_settings(), np.errstate(all="ignore"):
            uncertainty = self._uncertainty
            found = uncertainty.covariance(entries)
            found = self._of_successes(_scaled(found, uncertainty.variance) if scaled else found)
            is_free = self._of_successes(uncertainty.is_undetermined[:, entries].double()) > 0
        if is_free.any():
            names = variables.names(
                entries[is_free.view(-1, len(entries)).any(0).numpy(force=True)]
            )
            warnings.warn(
                f"The data do not determine {names}. The covariance is a pseudoinverse, which is "
                "right only for quantities that the free directions leave unchanged.",
                stacklevel=2,
            )
        return found.numpy() if variables.numpy else found

    @property
    def stderr(self) -> Any:
        """The standard error of each entry, in the form of `x`, scaled as `covariance` is.

        It is infinite for an entry that the data do not determine. A complex entry has those of its
        real and imaginary parts.
        """
        return self._stderr

    @cached_property
    def _stderr(self) -> Any:
        with step_settings(), np.errstate(all="ignore"):
            variances = self._uncertainty.variances()
            variances = _scaled(variances, self._uncertainty.variance[:, 0])
            return self._objective.variables.to_user(self._of_successes(variances.sqrt()))

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state.pop("_uncertainty", None)
        # An operator calls `fun`, which may not pickle.
        return state | {"_jac": None} if callable(state["_jac"]) else state


def _scaled(values: Tensor, variance: Tensor) -> Tensor:
    """Multiply, with 0·∞ = ∞: a perfect fit does not make an undetermined entry certain."""
    return torch.where(values.isinf() | variance.isinf(), torch.inf, values * variance)


def _jacobian(objective: SquaresCost, x: Tensor) -> Any:
    with step_settings(), np.errstate(all="ignore"):
        return objective.jacobian_for_user(x)
