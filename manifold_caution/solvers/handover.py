"""What a first-order run is told of its problem, and when it is to end."""

from typing import Any

import numpy as np

from ..problems.objective import PerProblem
from .arrays import dots
from .landscape import Site
from .second_order.chart import negligible_share
from .second_order.examination import MOST_DENSE
from .second_order.survey import Survey

EARLIEST, LATEST = 30, 200
"""The least and the most iterations in which L-BFGS must cut the gradient tenfold, or hand over.
Between them it gets half the dimension: a Newton step takes about that many products."""
LONG_RUN = 45
"""A large problem that takes more iterations is too hard for a short search to bound its error."""
NEVER = 2**40


def scales(here: Site, survey: Survey) -> dict[str, Any]:
    """Return the fields of a `State` that describe the start, in the user's units."""
    vectors = here.point.magnitudes, here.x - survey.start, here.point.pullback(here.egrad)
    size, travelled, egrad_norm, terms = np.sqrt(
        dots(*((v, v) for v in (*vectors, here.egrad * here.x)))
    )
    count, least, eps = here.x.shape[-1], survey.least_unit(), here.landscape.cost.eps
    curvature, share = survey.curvature / least**2, negligible_share(eps)
    if not len(survey.flat):
        share = share * np.fmin(least / size, 1)
    elif not survey.has_few_entries:  # each entry has a tolerance of its own, and some are small
        share = share / (10 * count**0.5)
    return {
        "eps": eps,
        "share": share,
        "has_flat": len(survey.flat) > 0,
        "point_size": np.maximum(size, survey.greatest_unit()),
        "least_size": survey.greatest_unit(),
        "travelled": travelled,
        "egrad_norm": egrad_norm,
        "terms": terms * count**0.5,
        "curvature": curvature if survey.curved is None else np.nan,
        "least_curvature": curvature,
        "greatest_curvature": curvature,
    }


def limits(here: Site, nit: PerProblem, patience: int, hands_over: bool) -> dict[str, Any]:
    """Return the fields of a `State` that say how long to go on."""
    count, is_double = here.x.shape[-1], here.landscape.cost.eps < 1e-10
    allowance, is_large = min(max(count // 2, EARLIEST), LATEST), count > MOST_DENSE
    return {
        "nit": nit,
        "allowance": allowance if hands_over else NEVER,
        "patience": max(patience, allowance) if hands_over and is_large else patience,
        "long_run": nit + LONG_RUN if is_large and is_double else NEVER,
    }
