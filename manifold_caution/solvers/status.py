"""Why a problem stops."""

from enum import IntEnum

# As plain integers, for compiled code.
RUNNING, CONVERGED, MAX_ITERATIONS, MAX_TIME, STALLED, WRONG_GRADIENT = range(-1, 5)
NOT_FINITE, INFEASIBLE, CALLBACK, INTERRUPTED, DIVERGED = range(5, 10)


class Status(IntEnum):
    """Why a problem stopped. Only `CONVERGED` is a success."""

    RUNNING = RUNNING
    CONVERGED = CONVERGED
    MAX_ITERATIONS = MAX_ITERATIONS
    MAX_TIME = MAX_TIME
    STALLED = STALLED
    WRONG_GRADIENT = WRONG_GRADIENT
    NOT_FINITE = NOT_FINITE
    INFEASIBLE = INFEASIBLE
    CALLBACK = CALLBACK
    INTERRUPTED = INTERRUPTED
    DIVERGED = DIVERGED

    @property
    def message(self) -> str:
        return _MESSAGES[self]


_MESSAGES = {
    Status.RUNNING: "Still running.",
    Status.CONVERGED: "x is a minimum, within the tolerance or the cost's measured noise.",
    Status.MAX_ITERATIONS: (
        "Reached maxiter before converging. Go on from this x with the default method, which "
        "turns to trust regions if the problem is badly conditioned, or add a preconditioner."
    ),
    Status.MAX_TIME: "Reached max_time before converging. Raise it, or go on from this x.",
    Status.STALLED: (
        "No step lowers the cost, but x could not be shown to be a minimum. If the cost is too "
        "noisy for that, compute it in float64, drop any large constant, and pass jac. Otherwise "
        "it may have a kink here, or an inexact gradient: run check_gradient(). On a manifold of "
        "your own, run check_retraction() too."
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
        "below? If not, add a penalty or a bound."
    ),
    Status.INFEASIBLE: (
        "The constraints could not be met. They may contradict each other or the manifold, or "
        "need another start. In float32, constraints that are nearly parallel may need float64."
    ),
    Status.CALLBACK: "The callback raised StopIteration.",
    Status.INTERRUPTED: "Interrupted. x is the best point so far, and you can go on from it.",
}
