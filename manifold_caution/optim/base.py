"""What every optimizer of this package shares: its weights, their batches, and its `step`."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from .._private import not_compiled
from .._settings import is_capturing, step_settings
from ..batches import Batch, Fused, Method, Stack, make_batches
from ..batches.targets import forms
from ..batches.trial import try_kernel
from ..caution import TANGENT, Mask, parse_mask
from ..kernels.plan import Outcome
from ..weights import masters
from ..weights.constrain import check_agreement
from ..weights.guards import refuse_hidden_weights, swapped_error
from ..weights.layouts import whole_layout
from ..weights.records import registry
from ..weights.weight import Group, Weight
from . import checkpoints
from .curvature import Curvatures
from .step import Outcomes, Step, completed

Closure = Callable[[], Any]
Selection = Callable[[list[Tensor]], list[Any]]
"""Returns None for each parameter that stays, and for any other what its batch depends on."""


def with_gradients(params: list[Tensor]) -> list[Any]:
    return [None if (g := param.grad) is None else g.is_sparse or g.dtype for param in params]


class ManifoldOptimizer(checkpoints.Checkpointed):
    """An optimizer that keeps its parameters on their manifolds.

    What does not change between steps is worked out once, as a *plan*: a list of batches.
    """

    _keeps_constraints = True
    _outcomes: Sequence[tuple[Batch, Outcome]] = ()
    _curvatures: Curvatures
    _plans: dict[str, tuple[Any, list[Batch]]]
    """For each name, all that the last plan depended on, and that plan."""
    _captured: tuple[Batch, ...] = ()
    """The batches whose tables a CUDA graph may still read."""

    def __init__(self, params: Any, defaults: Group) -> None:
        self._weights, self._plans = {}, {}
        super().__init__(params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_weights": self._weights}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._plans = {}

    @property
    def kept_share(self) -> float:
        """The share of coordinates that the masks kept in the last step, or NaN without any.

        Coordinates with a zero update or gradient are not counted. This waits for the device.
        """
        kept, voters = sum((counts for _, counts in self._counts()), np.zeros(2)).tolist()
        return kept / voters if voters else float("nan")

    @property
    def kept_shares(self) -> dict[Tensor, float]:
        """`kept_share` for each parameter that the last step masked, keyed as `state` is."""
        return {w.param: float(c[0] / c[1]) if c[1] else float("nan") for w, c in self._counts()}

    def _counts(self) -> Iterator[tuple[Weight, np.ndarray]]:
        for batch, (counts, _) in self._outcomes:
            if counts is not None:
                on_host = np.array(counts.tolist()).reshape(2, -1)
                yield from zip(batch.weights, on_host.T, strict=True)

    def _step_lengths(self) -> dict[Tensor, float]:
        """Return the norm of each parameter's change in the last step, if it had a gradient."""
        lengths: dict[Tensor, float] = {}
        for batch, (_, moves) in self._outcomes:
            terms = np.zeros(len(batch.params)) if moves is None else moves
            squares = torch.stack([torch.as_tensor(own).sum() for own in terms])
            squares = batch.shards.sum([squares])[0] if batch.shards else squares
            lengths.update(zip(batch.params, squares.sqrt().tolist(), strict=True))
        return lengths

    # The step.

    @not_compiled
    def step(self, closure: Closure | None = None) -> Any:
        """Take one step, after calling `closure` if there is one, and return its loss."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self.take_step()
        return loss

    def take_step(self) -> None:
        with step_settings():
            batches = self._plan()
            self._curvatures.begin()
            self._curvatures.complete_gradients()
            self._outcomes = self._step_batches(batches)
            self._curvatures.follow(self.state)

    def _step_batches(self, batches: list[Batch]) -> Outcomes:
        raise NotImplementedError

    def _method(self, group: Group) -> Method:
        raise NotImplementedError

    def _options(self, group: Group, weight: Weight) -> Group:
        """Return the options under which one of a group's weights is stepped."""
        return group

    def _twin(self, group: Group, param: Tensor, fused: bool) -> "ManifoldOptimizer":
        """Return an optimizer for `try_kernel`, whose kernel is the one that `group` would get."""
        raise NotImplementedError

    def _decay(self, batch: Batch) -> float:
        """Return a batch's weight decay. A curvature is no weight, and has none."""
        is_curvature = batch.weights[0].param in self._curvatures
        return 0.0 if is_curvature else float(batch.group.get("weight_decay") or 0)

    # The plan.

    def _plan(self, name: str = "step", select: Selection = with_gradients) -> list[Batch]:
        """Return the batches to step. The weights and the options are checked before any step."""
        members: list[Any] = [registry.version]
        key: list[Any] = [members]
        device = None
        for group in self.param_groups:
            self._parse_group(group)
            params = group["params"]
            moves = select(params)
            moving = [p for p, move in zip(params, moves, strict=True) if move is not None]
            members.append([*map(id, params)])
            key += id(group), group["mask"], self._method(group), moves, forms(moving)
            device = moving[0].device if moving else device
        known, batches = self._plans.get(name, ([None], []))
        has_members = members == known[0] and self._curvatures.are_unchanged()
        is_current = has_members and key == known
        if device and is_capturing(device):
            self._allow_capture(batches if is_current else None)
        if not has_members:
            self._find_all_weights()
        for weight in self._guarded:
            weight.check()
        if not is_current:
            self._plans.pop(name, None)
            self._plans[name] = key, (batches := self._make_plan(select))
        return batches

    def _find_all_weights(self) -> None:
        params = [param for group in self.param_groups for param in group["params"]]
        self._refuse_flat_copies(set(params))
        for index in range(len(self.param_groups)):
            self._find_weights(index)
        weights = {param: self._weights[param] for param in params}
        self._guarded = [w for w in weights.values() if w.constraint or not w.is_flat]
        self._curvatures = Curvatures(weights)

    def _refuse_flat_copies(self, params: set[Tensor]) -> None:
        """Raise an error if a constrained weight has left the groups, and only plain ones came."""
        come, constrained = params - self._weights.keys(), registry.by_tensor()
        if come and not any(id(p) in constrained or hasattr(p, "manifold") for p in come):
            for weight in (w for param, w in self._weights.items() if param not in params):
                is_live = weight.constraint is None or id(weight.param) in constrained
                if is_live and not weight.is_flat and weight.param.requires_grad:
                    raise swapped_error(weight.name, weight.manifold.geometry)

    def _make_plan(self, select: Selection) -> list[Batch]:
        batches, last = [], []
        for group in self.param_groups:
            weights = [self._weights[param] for param in group["params"]]
            checkpoints.upgrade(group, weights, self.state)
            method = self._method(group)
            kinds: dict[tuple[Method, bool], dict[Weight, Mask]] = defaultdict(dict)
            for weight, move in zip(weights, select(group["params"]), strict=True):
                if move is not None and weight.param.numel():
                    options = self._options(group, weight)
                    own = method if options is group else self._method(options)
                    kinds[own, weight.param in self._curvatures][weight] = self._mask(group, weight)
            trial = partial(self._try_kernel, group)
            for (own, is_curvature), masks in kinds.items():
                if is_curvature:
                    last += make_batches(group, masks, own._replace(kernel_rule=None), trial)
                else:
                    batches += make_batches(group, masks, own, trial)
        return batches + last  # a curvature is stepped after its points

    def _try_kernel(self, group: Group, weight: Weight, target: Any) -> None:
        mask, group = self._mask(group, weight).choice, self._options(group, weight)
        build = partial(self._twin, group | {"mask": mask})
        try_kernel(weight, target, (self._method(group).kernel_rule, mask), build)

    def _allow_capture(self, batches: list[Batch] | None) -> None:
        """Raise an error unless a CUDA graph of this step would be right at every replay."""
        cure = None if batches is not None else "Take a step outside the graph first."
        for batch in batches or ():
            lr, first = batch.group["lr"], batch.weights[0]
            if not (isinstance(batch, Fused) and batch.is_triton) or batch.shards:
                cure = f"{first.name} is sharded, or is not stepped by the Triton kernel."
            elif not (isinstance(lr, Tensor) and lr.device == first.param.device):
                cure = "Its rate would be frozen. Pass a tensor on the weights' device as lr."
            elif not batch.kernel.can_be_captured:
                cure = "Take a step outside the graph before each capture."
        if cure:
            raise RuntimeError(f"This step cannot be captured in a CUDA graph. {cure}")
        self._captured += tuple(batches or ())

    # Groups and their weights.

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        self._register_last_group()

    def _register_last_group(self) -> None:
        try:
            self._parse_group(self.param_groups[-1])
            self._register_group(len(self.param_groups) - 1)
        except Exception:
            for param in self._remove_last_group()["params"]:
                self._weights.pop(param, None)
            raise

    def _remove_last_group(self) -> Group:
        return self.param_groups.pop()

    def _register_group(self, index: int) -> None:
        """Find and check the manifolds of one group's parameters."""
        group = self.param_groups[index]
        self._find_weights(index)
        weights = [self._weights[param] for param in group["params"]]
        with step_settings():
            for weight in weights:
                weight.check()
                _try_users_functions(weight, self._mask(group, weight))
        checkpoints.mark_if_fresh(group, weights, self.state)

    def _parse_group(self, group: Group) -> None:
        # NumPy's scalars would keep a state dict from loading with weights_only=True.
        group.update({key: v.item() for key, v in group.items() if isinstance(v, np.generic)})
        if "manifold" in group:
            raise ValueError(
                'A parameter group takes no "manifold". Put the weight on it first, with '
                "manifold_caution.constrain(module, name, manifold)."
            )
        group["mask"] = (parse_mask(group["mask"]) or TANGENT).choice

    def _find_weights(self, index: int) -> None:
        group, constrained = self.param_groups[index], registry.by_tensor()
        ids = set(map(id, group["params"]))
        refuse_hidden_weights(group["params"], constrained)
        for orphan in (record for record in registry.records if record.is_orphan):
            module = orphan.module()
            if module is not None and ids & set(map(id, module.parameters())):
                raise orphan.missing_error()
        for position, param in enumerate(group["params"]):
            known = self._weights.get(param)
            record = constrained[id(param)][0] if id(param) in constrained else None
            if known and known.constraint in registry.records:
                record = known.constraint  # if it has another tensor now, `check` will say so
            if known and known.is_under(record):
                continue
            if "param_names" in group:
                name = group["param_names"][position]
            else:
                name = f"Parameter {position} of group {index}" if record is None else str(record)
                name += "" if is_lazy(param) else f", of shape {tuple(param.shape)},"
            for other in constrained.get(id(param), [])[1:]:
                assert record is not None
                check_agreement(name, record.manifold, record.view(param), other, param)
            self._weights[param] = Weight(param, name, record)

    def _mask(self, group: Group, weight: Weight) -> Mask:
        try:
            choice = self._options(group, weight)["mask"]
            return weight.manifold.resolve_mask(parse_mask(choice) or TANGENT)
        except ValueError as error:
            raise ValueError(f"{weight.name} cannot take this mask. {error}") from None


def _try_users_functions(weight: Weight, mask: Mask) -> None:
    """Call any mask, projection or retraction of the user's now, so that none fails in a step."""
    plugged = mask.is_users or weight.manifold.is_plugged
    if plugged and not (is_lazy(weight.param) or weight.param.is_meta):
        values = [masters.value_of(weight, {})]
        step = Step(
            Stack({}, mask, [weight], whole_layout(weight.param, weight.view)), [{}], values
        )
        step.set_gradients(values)
        step.space.retract(completed(step.direction(step.grad, 0.0)))
