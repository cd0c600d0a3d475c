"""Why a problem stops."""

from enum import IntEnum


class Status(IntEnum):
    """Why a problem stopped. Only `CONVERGED` is a success. `message` has the cause and remedy."""

    RUNNING = -1
    CONVERGED = 0
    MAX_ITERATIONS = 1
    MAX_TIME = 2
    STALLED = 3
    WRONG_GRADIENT = 4
    NOT_FINITE = 5
    INFEASIBLE = 6
    CALLBACK = 7
    INTERRUPTED = 8
    DIVERGED = 9
    FLAT = 10
    NOT_SMOOTH = 11

    @property
    def message(self) -> str:
        return _MESSAGES[self]


STATIONARY = (
    "x is stationary, within the tolerance or the cost's measured noise. No way down was found, "
    "but the search for a saddle was cut short: raise the option screen_steps to finish it."
)
"""The message of a success whose curvature is not all known."""


def flat_message(names: str) -> str:
    return (
        f"The cost has ceased to depend on {names}, so x may be on a plateau and far from any "
        "minimum. Start nearer to the answer, or bound what has run off."
    )


_MESSAGES = {
    Status.RUNNING: "Still running.",
    Status.CONVERGED: "x is a minimum, within the tolerance or the cost's measured noise.",
    Status.MAX_ITERATIONS: (
        "Reached maxiter or maxfev before converging. Go on from this x with the default method, "
        "which turns to trust regions if the problem is badly conditioned, or add a preconditioner."
    ),
    Status.MAX_TIME: "Reached max_time before converging. Raise it, or go on from this x.",
    Status.STALLED: (
        "No step lowers the cost, but x could not be shown to be a minimum. If the cost is too "
        "noisy for that, compute it in float64, drop any large constant, and pass jac. Otherwise "
        "the gradient may be inexact: run check_gradient(). On a manifold of your own, run "
        "check_retraction() too."
    ),
    Status.WRONG_GRADIENT: (
        "The gradient does not match the cost. jac must return the Euclidean gradient of fun, or "
        "with riemannian=True the Riemannian one: check its sign and scale with check_gradient()."
    ),
    Status.NOT_FINITE: (
        "The cost at x0 is not finite, or its gradient is not, as autograd's is at a zero distance "
        "or at tied eigenvalues. Start from another point."
    ),
    Status.DIVERGED: (
        "x is running off to infinity, or to the edge of an open manifold. Is the cost bounded "
        "below? If not, add a penalty or a bound. If x may be on the edge, use a set that has it, "
        "such as Box(0) in place of Positive()."
    ),
    Status.INFEASIBLE: (
        "The constraints could not be met. They may contradict each other or the manifold, or "
        "need another start. In float32, constraints that are nearly parallel may need float64."
    ),
    Status.FLAT: flat_message("some variables"),
    Status.NOT_SMOOTH: (
        "The cost has a kink at or near x, as abs, max and a norm do at zero, so x may not be a "
        "minimum. Split it: write |u| as p + n with u = p − n and bounds p, n ≥ 0, and max(a, b) "
        "as t with constraints t ≥ a, b. Or smooth it: write |u| as sqrt(u² + δ²)."
    ),
    Status.CALLBACK: "The callback raised StopIteration.",
    Status.INTERRUPTED: "Interrupted. x is the best point so far, and you can go on from it.",
}
