"""Choose a method for a constrained problem, and report its answer."""

from torch import Tensor

from ...problems.constraints import Constraint, ConstraintSet
from ...problems.objective import Objective
from ..result import Result, for_user
from ..run import Run
from ..status import Status
from .augmented import solve_augmented
from .model import Problem
from .sqp import SQP

MOST_COORDINATES = 200
MOST_ROWS = 400
"""Up to these sizes, an iteration's dense factorizations take about 10⁸ operations."""


def solve_constrained(
    objective: Objective, constraints: list[Constraint], x: Tensor, run: Run
) -> Result:
    """Minimize by SQP where it applies, and by an augmented Lagrangian elsewhere or after it."""
    rows = ConstraintSet(constraints, x)
    answer = None
    if _suits_sqp(rows, x, run):
        run.method = "sqp"
        sqp = SQP(Problem(objective, rows, x), x, run)
        answer = sqp.solve()
        status = answer[0].status
        if status in (Status.STALLED, Status.INFEASIBLE) and run.halted is None:
            # The start is the safer place unless SQP has found a feasible point.
            x, answer = sqp.here.x if sqp.is_feasible() else x, None
    outcome, multipliers = answer or solve_augmented(objective, rows, x, run)
    result = run.result(outcome)
    violation = rows.largest_violation(rows.values(outcome.x))
    result.violation = for_user(objective.variables, violation)
    result.multipliers = rows.multipliers(multipliers)
    assert result._answer is not None
    result._answer = result._answer._replace(rows=rows, multipliers=multipliers)
    return result


def _suits_sqp(rows: ConstraintSet, x: Tensor, run: Run) -> bool:
    variables = rows.variables
    if not run.options.adapts or variables.batch_shape:
        return False
    for block, space in zip(variables.blocks, variables.spaces(x), strict=True):
        if space.kinks() is not None and not block.is_box:
            return False
    if variables.is_masked or run.options.preconditioner is not None:
        if run.options.asked is not None:
            raise ValueError(
                '"sqp" takes no mask or preconditioner. Leave out the method, and the augmented '
                "Lagrangian will use it."
            )
        return False
    is_small = variables.length <= MOST_COORDINATES and rows.count <= MOST_ROWS
    return is_small or run.options.asked is not None
