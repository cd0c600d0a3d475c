"""One parameter as an optimizer sees it."""

from functools import cache
from typing import Any

import geoopt
import torch
from torch import Tensor

from .._private import version
from ..caution import CautiousManifold, Mask, as_cautious
from ..manifolds import Euclidean
from ..manifolds.linalg import working_dtype
from .layouts import Layout, is_sharded, layout_by_rows, whole_layout
from .records import Constraint
from .views import View

Group = dict[str, Any]
"""An optimizer's group of parameters, with its options."""


@cache
def flat_space() -> CautiousManifold:
    return CautiousManifold(Euclidean())


class Weight:
    """A parameter with its manifold, and the name by which errors call it."""

    def __init__(self, param: Tensor, name: str, constraint: Constraint | None) -> None:
        given = getattr(param, "manifold", None) if constraint is None else constraint.manifold
        self.__setstate__({"param": param, "name": name, "constraint": constraint, "_given": given})

    def __getstate__(self) -> dict[str, Any]:
        return {key: self.__dict__[key] for key in ("param", "name", "constraint", "_given")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.param: Tensor = state["param"]
        self.name: str = state["name"]
        self.constraint: Constraint | None = state["constraint"]
        self._given = given = state["_given"]
        self.manifold = as_cautious(given) if isinstance(given, geoopt.Manifold) else flat_space()
        self.kernel_form = form = self.manifold.kernel_form()
        self.is_flat = form is not None and form.kind == "flat"
        self._is_on_spheres = form is not None and form.kind == "sphere"
        self.under_a_metric = not self.manifold.has_ambient_coordinates
        self._view = View.reshaping((-1,), (-1,))
        self.description = self.manifold.description
        self.manifold_parameters = list(self.manifold.geometry.parameters())
        """Such as a curvature or a scale, whether or not they are trained."""
        self.indirect_gradient: Tensor | None = None
        """For such a parameter, the part of its gradient that `.grad` lacks."""
        self._version_checked: int | None = None
        self._manifold_versions: dict[Tensor, int] = {}

    @property
    def curvatures(self) -> list[torch.nn.Parameter]:
        """The trained parameters on which the set of points depends."""
        return self.manifold.learnable() if self.manifold_parameters else []

    @property
    def view(self) -> View:
        if self._view.shape != (shape := self.param.shape):
            record = self.constraint
            self._view = View.reshaping(shape, shape) if record is None else record.view(self.param)
        return self._view

    @property
    def padding_row(self) -> int | None:
        return None if self.constraint is None else self.constraint.padding_row

    @property
    def has_separate_rows(self) -> bool:
        """Whether any of its rows can be stepped without the others."""
        view, ndim = self.view, self.manifold.ndim
        if is_sharded(self.param) or not view.rows_hold_points(ndim) or self.manifold.is_plugged:
            return False
        # A box's bounds, for one, may differ from row to row, or be laid out for a view.
        if not (ndim or self.is_flat or view.is_identity):
            return False
        return self.manifold.fits((1, *(view.point(ndim) or view.shape[1:])))

    def like_param(self, stored: Tensor) -> Tensor:
        return self.layout(None).like_param(stored) if is_sharded(self.param) else stored

    def is_under(self, record: Constraint | None) -> bool:
        """Whether this was built from the constraint as it is now."""
        if record is None or record is not self.constraint:
            return record is self.constraint
        return record.manifold is self._given and record.view(self.param) == self.view

    def check(self) -> None:
        """Raise an error if the parameter has left its module, or was set off its manifold."""
        record = self.constraint
        if record is not None and record.tensor is not self.param and record.module() is not None:
            if record.tensor is None:
                raise record.missing_error()
            # Between a forward and a backward pass, FSDP lends the module a gathered tensor.
            if not is_sharded(self.param) or is_sharded(record.tensor):
                raise RuntimeError(
                    f"{self.name} was replaced in its module after the optimizer was built, so "
                    "the optimizer holds a stale tensor. Build the optimizer after sharding, "
                    "to_empty() or load_state_dict(assign=True)."
                )
        if not self.is_flat and version(self.param) != self._version_checked:
            self._check_on_manifold()
            self.mark_checked()
        elif self.manifold_parameters:
            self._check_manifold_parameters()

    def _check_manifold_parameters(self) -> None:
        changed = {p for p, seen in self._manifold_versions.items() if version(p) != seen}
        if changed.intersection(self.curvatures):
            raise RuntimeError(
                f"The curvature under {self.name} was changed outside this optimizer, so the "
                "points could not follow it. Give the curvature to the optimizer that has the "
                "weight, in a group of its own if it needs another rate."
            )
        if changed:
            self._check_on_manifold()
            self.mark_checked()

    def mark_checked(self) -> None:
        self._version_checked = version(self.param)
        if self.manifold_parameters:
            self._manifold_versions = {p: version(p) for p in self.manifold_parameters}

    def _check_on_manifold(self) -> None:
        cure = (
            "If it was averaged or initialised again, call manifold_caution.project(model). If it "
            "was loaded, first check that it has the manifold and the view that it was saved with."
        )
        if self.constraint is None:
            cure = "Start it from manifold.random(...), or call manifold_caution.project(model)."
        x, layout = self.param.detach(), self.layout(None)
        if layout.shards:
            # All processes must agree, or the rest would wait for one that raised.
            shard = layout.unwrap(x).to(working_dtype(x.dtype))
            off = ~(self.manifold.defect(shard) <= self.manifold.allowance(x.dtype))
            if not layout.shards.sum([off.sum()])[0]:
                return
        whole = whole_layout(self.param, self.view)
        point = whole.unwrap(x)
        try:
            self.manifold.check(point, self.name, cure)
        except ValueError:
            # A weight that has been cast up from half precision is as far off as rounding left it.
            halves = [
                point.to(dtype) for dtype in (torch.bfloat16, torch.float16) if not x.is_complex()
            ]
            rounded = next((half for half in halves if torch.equal(half.to(x.dtype), point)), None)
            if rounded is None or working_dtype(x.dtype) != x.dtype:
                raise
            self.manifold.check(rounded, self.name, cure)
            x.copy_(whole.wrap(self.manifold.projx(point)))

    def layout(self, mask: Mask | None) -> Layout:
        """Return the layout for a step under this mask, or for work that needs no mask."""
        if self.is_flat:
            by_rows = mask is None or mask.is_entrywise(flat=True)
        else:
            by_rows = self._is_on_spheres and not (mask and mask.is_users)
        if by_rows:
            return layout_by_rows(self.param, self.view, 0 if self.is_flat else self.manifold.ndim)
        return whole_layout(self.param, self.view)

    def gradient(self) -> Tensor:
        """Return the gradient, dense and in the working dtype. It may be `.grad`'s own memory."""
        grad, dtype = self.param.grad, working_dtype(self.param.dtype)
        assert grad is not None
        if grad.layout != torch.strided:
            grad = grad.to_dense()
        grad = grad if grad.dtype == dtype else grad.to(dtype)
        return grad if self.indirect_gradient is None else grad + self.indirect_gradient
