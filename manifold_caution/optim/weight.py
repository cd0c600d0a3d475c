"""One parameter as an optimizer sees it (`Weight`), and one step of it (`Move`)."""

from functools import cache, cached_property
from typing import Any

import geoopt
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ..caution import CautiousManifold, CautiousStep, Mask, as_cautious
from ..kernels import Plan, plan
from ..manifolds import Euclidean
from ..manifolds.linalg import working_dtype
from .constraints import Constraint
from .layout import Layout, is_sharded, layout_of

State = dict[str, Any]

KERNEL_MASKS: dict[Mask, int] = {
    None: plan.UNMASKED,
    "tangent": plan.TANGENT,
    "ambient": plan.AMBIENT,
}


WARM_START = "warm_start."
"""What comes before a warm start's name in the optimizer's state."""
_UNPREFIXED = "singular_vector"  # its name in format 1, which distributed checkpoints look for


@cache
def _flat_space() -> CautiousManifold:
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
        self.manifold = as_cautious(given) if isinstance(given, geoopt.Manifold) else _flat_space()
        form = self.manifold.kernel_form()
        self.is_flat = form is not None and form.kind == "flat"
        self.sphere = form if form is not None and form.kind == "sphere" else None
        self.under_a_metric = not self.manifold.has_ambient_coordinates
        self.as_matrix = self.constraint is not None and not self.manifold.is_entrywise
        self.manifold_parameters = list(self.manifold.geometry.parameters())
        """Such as a curvature or a scale, whether or not they are trained."""
        self.indirect_gradient: Tensor | None = None
        """For such a parameter, the part of its gradient that `.grad` lacks."""
        self._version_checked = -1
        self._manifold_versions: dict[Tensor, int] = {}

    @property
    def curvatures(self) -> list[torch.nn.Parameter]:
        """The trained parameters on which the set of points depends."""
        return self.manifold.learnable() if self.manifold_parameters else []

    def is_under(self, record: Constraint | None) -> bool:
        """Whether this was built from the constraint as it is now."""
        return record is self.constraint and (record is None or record.manifold is self._given)

    def check(self) -> None:
        """Raise an error if the parameter has left its module, or was set off its manifold."""
        record = self.constraint
        if record is not None and record.tensor is not self.param and record.module() is not None:
            if record.tensor is None:
                raise record.lost()
            # Between a forward and a backward pass, FSDP lends the module a gathered tensor.
            if not is_sharded(self.param) or is_sharded(record.tensor):
                raise RuntimeError(
                    f"{self.name} was replaced in its module after the optimizer was built, so "
                    "the optimizer holds a stale tensor. Build the optimizer after sharding, "
                    "to_empty() or load_state_dict(assign=True)."
                )
        if not self.is_flat and self.param._version != self._version_checked:
            self._check_on_manifold()
            self.mark_checked()
        elif self.manifold_parameters:
            self._check_manifold_parameters()

    def _check_manifold_parameters(self) -> None:
        changed = {p for p, version in self._manifold_versions.items() if p._version != version}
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
        self._version_checked = self.param._version
        if self.manifold_parameters:
            self._manifold_versions = {p: p._version for p in self.manifold_parameters}

    def _check_on_manifold(self) -> None:
        cure = "Call constrain() after initialising it."
        if self.constraint is None:
            cure = "Start it from manifold.random(...) or manifold.projx(...)."
        x, layout = self.param.detach(), self.layout(None)
        if layout.pool is not None:
            # All processes must reach one verdict, or the rest would wait for one that raised.
            shard = layout.unwrap(x).to(working_dtype(x.dtype))
            off = ~(self.manifold.defect(shard) <= self.manifold.allowance(x.dtype))
            if not layout.pool(off.sum()):
                return
        whole = layout_of(self.param, self.as_matrix, rows_apart=False)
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

    @torch.no_grad()
    def rehearse(self, mask: Mask) -> None:
        """Try any functions of the user's now, so that they cannot fail half-way through a step."""
        plugged = callable(mask) or self.manifold.is_plugged
        if plugged and not (is_lazy(self.param) or self.param.is_meta):
            value = self.value({})
            move = Move(self, mask, {}, value, value)
            move.arrival(0 * move.direction(value), 0.0)

    def layout(self, mask: Mask) -> Layout:
        ndim = min(self.param.ndim, 2) if self.as_matrix else self.param.ndim
        rows_apart = self.is_flat and mask != "vector"
        rows_apart |= self.sphere is not None and self.manifold.ndim < ndim
        return layout_of(self.param, self.as_matrix, rows_apart and not callable(mask))

    def value(self, state: State) -> Tensor:
        """Return the tensor to step: the parameter, or a master copy if it has half precision."""
        param = self.param.detach()
        dtype = working_dtype(param.dtype)
        if dtype == param.dtype:
            return param
        master = state.get("master")
        if master is None:
            layout, master = self.layout(None), torch.empty_like(param, dtype=dtype)
            return master.copy_(layout.wrap(self.manifold.widen(layout.unwrap(param))))
        # Where the parameter is not the rounded copy, someone has set it since the last step.
        return master.copy_(torch.where(self.rounded(master) == param, master, param.to(dtype)))

    def rounded(self, value: Tensor) -> Tensor:
        """Return a value in the parameter's dtype."""
        if value.dtype == self.param.dtype or not self.under_a_metric:
            return value.to(self.param.dtype)
        layout = self.layout(None)
        return layout.wrap(self.manifold.rounded(layout.unwrap(value), self.param.dtype))

    def publish(self, value: Tensor, state: State, moved: bool) -> None:
        """Finish a step that has changed `value` in place."""
        if value.dtype != self.param.dtype:
            state["master"] = value
            if moved:
                self.param.copy_(self.rounded(value) if self.under_a_metric else value)
        self.mark_checked()

    def gradient(self) -> Tensor:
        """Return the gradient, dense and in the working dtype. It may be `.grad`'s own memory."""
        assert self.param.grad is not None
        grad, dtype = self.param.grad.detach(), working_dtype(self.param.dtype)
        if grad.layout != torch.strided:
            grad = grad.to_dense()
        grad = grad if grad.dtype == dtype else grad.to(dtype)
        return grad if self.indirect_gradient is None else grad + self.indirect_gradient

    def plan(self, mask: Mask, step: float, decay: float) -> Plan | None:
        """Describe the step to a fused kernel, or return None if it is beyond them."""
        if self.is_flat and mask == "householder":
            mask = "tangent"
        if callable(mask) or mask not in KERNEL_MASKS:
            return None
        if self.is_flat:
            return Plan(plan.FLAT, self.param.numel(), KERNEL_MASKS[mask], step, decay)
        if self.sphere is None:
            return None
        shape, axes = self.param.shape, self.manifold.ndim
        if self.constraint is not None and len(shape) > 2:
            axes += len(shape) - 2
        norm = plan.DRIFT if self.sphere.drifts else self.sphere.radius or plan.KEEP
        length, decay = shape[-axes:].numel(), decay * self.sphere.drifts
        return Plan(plan.SPHERE, length, KERNEL_MASKS[mask], step, decay, norm, True)


class Move:
    """The plain torch step of one weight, from `value` with the gradient `grad`.

    Tensors come and go in the parameter's own shape and sharding, except for directions, which
    stay as the manifold sees them. Gradients and updates are in the tangent space's coordinates.
    """

    def __init__(
        self, weight: Weight, mask: Mask, state: State, value: Tensor, grad: Tensor
    ) -> None:
        self.weight, self.layout = weight, weight.layout(mask)
        self.grad = self.layout.unwrap(grad)
        memory = {
            key.removeprefix(WARM_START): kept
            for key, kept in state.items()
            if key.startswith(WARM_START) or key == _UNPREFIXED
        }
        self.space = weight.manifold.at(self.layout.unwrap(value), None, memory)
        self.step = CautiousStep(self.space, mask, 0, self.layout.pool)

    @property
    def warm_starts(self) -> State:
        """What to add to the optimizer's state after the step."""
        kept = self.space.memory.items()
        return {key if key == _UNPREFIXED else WARM_START + key: value for key, value in kept}

    @cached_property
    def covector(self) -> Tensor:
        return self.space.covector(self.grad)

    def tangent_gradient(self) -> Tensor:
        """Return the Riemannian gradient, which is what an update rule must be fed.

        Fed the Euclidean one, Adam scales each coordinate by a radial part that never goes to
        zero, and stalls short of the optimum.
        """
        return self.layout.wrap(self.space.sharp(self.covector))

    def direction(self, update: Tensor, second_moment: Tensor | None = None) -> Tensor:
        """Return the masked update. Pass the `second_moment` by whose root it was divided."""
        update = self.layout.unwrap(update)
        if second_moment is not None and self.weight.under_a_metric:
            update = self.space.adapted(update, self.layout.unwrap(second_moment))
        return self.keep_padding(self.step.direction(update, self.grad, self.covector))

    def arrival(self, displacement: Tensor, decay: float) -> Tensor:
        """Return the new value, after a tangent displacement and decoupled weight decay."""
        point = self.keep_padding(self.space.retract(displacement))
        return self.layout.wrap(self.space.decayed(point, decay) if decay else point)

    def keep_padding(self, tensor: Tensor) -> Tensor:
        """Hold an embedding's padding row at zero, where the manifold mixes its rows."""
        record = self.weight.constraint
        if record is None or record.padding_row is None or self.weight.manifold.ndim < 2:
            return tensor
        tensor = tensor.clone()
        tensor[record.padding_row] *= self.space.x[record.padding_row].any()
        return tensor
