"""The named methods, each a thin pairing of pieces, and the options that each takes."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .._arguments import choose
from .atlas import AtlasMethod
from .descent import AcrossKinks, Descent, Method, ProjectedGradient
from .directions import BarzilaiBorwein, ConjugateGradient, Momentum, Steepest
from .lbfgs import LBFGS
from .problem import Problem
from .search import SEARCHES, Search
from .trust_regions import TrustRegions


@dataclass(frozen=True)
class Recipe:
    """A method: what its own options are passed to, and its defaults.

    Args:
        make: Builds the direction, or the whole method if there is no `search`.
        search: The default line search.
        flatness: The strong Wolfe constant, should that search be used.
        strict: Whether it refuses even a rise in cost that is only rounding.
        masked: Whether `mask="auto"` gives it a mask.
    """

    make: Callable[..., Any]
    search: str | None
    maxiter: int = 10_000
    flatness: float = 0.9
    strict: bool = False
    masked: bool = False

    @property
    def options(self) -> list[str]:
        own = [name for name in inspect.signature(self.make).parameters if name != "total_steps"]
        return own if self.search is None else [*own, "line_search"]

    def build(self, options: dict[str, Any], problem: Problem, maxiter: int) -> Method:
        own = {key: value for key, value in options.items() if key != "line_search"}
        if self.make is AtlasMethod:  # it never searches, so it needs no help at a kink
            if problem.preconditioner is not None:
                raise ValueError('"atlas" scales its own steps, and takes no preconditioner.')
            return AtlasMethod(max(maxiter, 1), **own)
        method = self.make(**own)
        if self.search is not None:
            method = Descent(method, self._search(options.get("line_search", self.search)))
        projected = ProjectedGradient(self._search("armijo" if self.strict else "non-monotone"))
        return AcrossKinks(method, projected)

    def _search(self, name: str) -> Search:
        name = choose("line_search", name, SEARCHES)
        memory = 10 if name == "non-monotone" else 1
        return Search(
            self.flatness if name == "wolfe" else None, memory, self.strict and memory == 1
        )


METHODS = {
    "gradient-descent": Recipe(Steepest, "armijo"),
    "momentum": Recipe(Momentum, "armijo", strict=True, masked=True),
    "cg": Recipe(ConjugateGradient, "wolfe", flatness=0.1),
    "bb": Recipe(BarzilaiBorwein, "non-monotone"),
    "lbfgs": Recipe(LBFGS, "wolfe"),
    "trust-regions": Recipe(TrustRegions, None, maxiter=1000),
    "atlas": Recipe(AtlasMethod, None, maxiter=1000, masked=True),
}
