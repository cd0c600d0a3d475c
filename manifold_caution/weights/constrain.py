"""Put a module's weights on manifolds, look at them there, and take them off."""

import math
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple, TypeVar

import geoopt
import torch
from torch import Tensor, nn

from .._arguments import require
from .._private import own_parameters
from .._settings import geometry_settings
from ..caution import as_cautious
from ..manifolds.equality import same_manifold
from ..manifolds.linalg import all_finite, working_dtype
from . import curvatures
from .layouts import whole_layout
from .names import Names, Place, find, is_pattern, listed, place_of, places, require_module
from .padding import check_padding, padding_mask
from .records import ATTRIBUTE, Constraint, anchored, records_in, registry, shared_with
from .views import View, default_view, traced_view

Module = TypeVar("Module", bound=nn.Module)
Aim = Literal["nearest", "start", "resume"]
"""Where a weight is moved. To resume is to start, unless it is within its manifold's tolerance."""


class Target(NamedTuple):
    """A parameter, and the set on which it is to lie."""

    name: str
    param: Tensor
    manifold: geoopt.Manifold
    view: View
    padding_row: int | None = None
    moved: float = math.nan


def constrain(
    module: Module,
    names: Names | None = None,
    manifold: geoopt.Manifold | Callable[[Tensor], geoopt.Manifold | None] | None = None,
    *,
    view: Callable[[Tensor], Tensor] | None = None,
) -> Module:
    """Move some of a module's parameters to the nearest points of `manifold`, and keep them there.

    `forward` does not change, and nor do the keys of `state_dict`, except that a learnable
    curvature which the module lacks is added to it. Train the module with an optimizer of this
    package, or with any other inside `Cautious`: a bare one raises an error. If this call fails,
    it changes nothing.

    Args:
        module: The module, which is changed in place and returned.
        names: A parameter's name, such as "encoder.proj.weight", a pattern such as
            "blocks.*.mlp.*.weight", or a list of those. A `*` matches dots too.
        manifold: Any manifold, or a function that returns one for each weight, as for a radius
            that depends on the shape. A weight for which it returns None is left as it is. A
            manifold replaces an earlier constraint.
            Without it, each must be a `geoopt.ManifoldParameter`, whose own manifold is recorded,
            so that it survives sharding and `assign=True`. `constrain(module)` does that for all.
        view: A function that only reshapes and permutes a weight, into what the manifold is to
            see, such as `lambda w: w.T`. Leading axes of its result are copies of the manifold.
            Without it, a convolution is seen as the matrix (outputs, everything else), and any
            other weight as it is, which needs two axes or fewer unless the manifold is a `Box`.
    """
    require(view is None or callable(view), "view", view, "a function of the weight, or None")
    require(names is not None or manifold is None, "names", names, 'a name such as "proj.weight"')
    found = _manifold_parameters(module) if names is None else find(module, names)
    holders = shared_with([(place.owner, place.leaf) for place in found])
    traced: dict[torch.Size, View] = {}
    choices = []
    params = {id(place.param): place for place in found}
    manifolds = {key: _manifold_for(place, manifold) for key, place in params.items()}
    found = [place for place in found if manifolds[id(place.param)] is not None]
    holders = [
        (m, leaf) for m, leaf in holders if manifolds[id(own_parameters(m)[leaf])] is not None
    ]
    for place in found:
        cautious, shape = as_cautious(chosen := manifolds[id(place.param)]), place.param.shape
        if view is not None:
            seen = traced[shape] = traced.get(shape) or traced_view(view, shape, place.path)
        elif (
            cautious.is_entrywise
            or not cautious.ndim
            or isinstance(place.param, geoopt.ManifoldParameter)
        ):
            seen = View.reshaping(shape, shape)
        else:
            seen = default_view(place.owner, place.leaf, shape, place.path)
        choices.append((chosen, seen))
    put_on(module, found, holders, choices, "start")
    return module


def put_on(
    module: nn.Module,
    found: list[Place],
    holders: list[tuple[nn.Module, str]],
    choices: list[tuple[geoopt.Manifold, View]],
    aim: Aim,
) -> None:
    """Give each place its manifold and view, and record them on all the parameter's `holders`."""
    targets = []
    for place, choice in zip(found, choices, strict=True):
        padding = getattr(place.owner, "padding_idx", None) if place.leaf == "weight" else None
        targets.append(Target(place.path, place.param, *choice, padding))
    _check_ties(found, targets)
    records = {}
    for (path, owner, leaf), target in zip(found, _move_onto(targets, aim), strict=True):
        state = {"manifold": target.manifold, "view": target.view, "moved": target.moved}
        record = Constraint.put(owner, leaf, path=path, tensor=target.param, **state)
        records[id(target.param)] = record
        detached = curvatures.detach(owner, leaf)
        curvatures.attach(module, record)
        curvatures.reattach(detached, module)
    for owner, leaf in holders:
        own, param = vars(owner).get(ATTRIBUTE, {}).get(leaf), own_parameters(owner)[leaf]
        if own is None or not own.is_named:
            records[id(param)].extend_to(owner, leaf, param)


def _manifold_parameters(module: nn.Module) -> list[Place]:
    require_module(module)
    found = [p for p in places(module) if isinstance(p.param, geoopt.ManifoldParameter)]
    if not found:
        raise ValueError(
            f"{type(module).__name__} has no ManifoldParameter. Name a weight and its manifold, "
            'as in constrain(module, "weight", Sphere()).'
        )
    return found


def _manifold_for(place: Place, manifold: Any) -> Any:
    param, name = place.param, place.path
    if nn.parameter.is_lazy(param):
        raise ValueError(f"{name} has no shape yet. Run the lazy module once, then constrain it.")
    if callable(manifold) and not isinstance(manifold, nn.Module | type):
        whole = whole_layout(param, View.reshaping(param.shape, param.shape))
        if (manifold := manifold(whole.unwrap(param.detach()))) is None:
            return None
        expected = "a manifold, such as Sphere(), or None"
        require(isinstance(manifold, geoopt.Manifold), f"The result for {name}", manifold, expected)
    if not isinstance(param, geoopt.ManifoldParameter):
        if manifold is None:
            raise TypeError(
                f"{name} is not a ManifoldParameter. Pass its manifold, such as Sphere()."
            )
        return manifold
    if manifold is not None and not same_manifold(manifold, param.manifold):
        raise TypeError(
            f"{name} is a ManifoldParameter on {param.manifold!r} already. To record that, leave "
            "the manifold out."
        )
    return param.manifold


def _check_ties(found: list[Place], targets: list[Target]) -> None:
    """Refuse to put one tensor on two manifolds."""
    replaced = {(id(place.owner), place.leaf) for place in found}
    # Listing every record for each new weight would take quadratic time.
    by_tensor = registry.by_tensor() if any(anchored(t.param) for t in targets) else {}
    for name, param, manifold, view, *_ in targets:
        for other in by_tensor.get(id(param), []):
            if other.is_named and (id(other.module()), other.name) not in replaced:
                check_agreement(name, manifold, view, other, param)


def check_agreement(
    name: str, manifold: geoopt.Manifold, view: View, other: Constraint, param: Tensor
) -> None:
    """Raise an error unless the `other` record of a tied weight says the same."""
    if not same_manifold(other.manifold, manifold) or other.view(param) != view:
        raise ValueError(
            f"{name} is tied to {other}, which is on {other.manifold!r}, so it cannot be on "
            f"another {manifold!r}, or have another view. Call unconstrain() on it first."
        )


def _move_onto(targets: list[Target], aim: Aim) -> list[Target]:
    """Move all the parameters, or none of them. Return the targets with how far they moved."""
    with geometry_settings():
        found = [_nearest(target, aim) for target in targets]
        for target, (value, _) in zip(targets, found, strict=True):
            if value is not None:
                target.param.copy_(value)
    return [t._replace(moved=moved) for t, (_, moved) in zip(targets, found, strict=True)]


def _nearest(target: Target, aim: Aim) -> tuple[Tensor | None, float]:
    """Return the parameter's new value, or None if it is there already, and the relative move."""
    name, param, given, view, row, _ = target
    manifold, layout = as_cautious(given), whole_layout(param, view)
    x = layout.unwrap(param.detach()).to(working_dtype(param.dtype))
    manifold.check_form(x, name)
    if x.is_meta or not x.numel():
        return None, math.nan
    if not all_finite(x):
        raise ValueError(f"{name} has NaN or infinite entries. Initialise it, then constrain it.")
    padding = padding_mask(view, row, manifold.ndim, x)
    if row is None:  # a padding row is no point, and need not suit a user's methods
        manifold.check_definition(x, name)
    rounding = max(8 * torch.finfo(x.dtype).eps, torch.finfo(param.dtype).eps / 2)
    if manifold.defect(x).max() <= (
        manifold.allowance(param.dtype) if aim == "resume" else rounding
    ):
        check_padding(manifold, x, name, padding)
        return None, 0.0
    cure = "It has no nearest point there: initialise it to other values."
    if manifold.ndim >= 2:  # a zero among a sphere's rows is padding, but a zero matrix is not
        manifold.geometry.check_start(x, name)
    nearest = manifold.projx(x) if aim == "nearest" else manifold.placed(x)
    if padding is not None and nearest[padding].abs().max() < 1e-4 and not x[padding].any():
        nearest[padding] = 0  # rounding noise, which Adam would blow up
    manifold.check(nearest, name, cure)
    check_padding(manifold, nearest, name, padding)
    moved = float((nearest - x).norm() / x.norm())
    return layout.wrap(manifold.rounded(nearest, param.dtype)), moved


def project(module: Module) -> Module:
    """Move each parameter in `constraints(module)` to the nearest point of its manifold.

    Call it after averaging weights, as EMA and SWA do, or after loading some that were trained
    without the constraint. The module is changed in place and returned.
    """
    _move_onto(list(constrained_weights(module)), "nearest")
    # A constrained module may have been given another module's weight.
    by_tensor = registry.by_tensor()
    for _, owner, leaf in places(module):
        if leaf not in vars(owner).get(ATTRIBUTE, {}):
            for record in by_tensor.get(id(param := own_parameters(owner)[leaf]), [])[:1]:
                record.extend_to(owner, leaf, param)
    return module


def unconstrain(module: Module, names: Names | None = None) -> Module:
    """Remove some constraints, named as for `constrain`, or all. The values stay as they are."""
    require_module(module)
    by_tensor = registry.by_tensor()
    chosen = list(records_in(module)) if names is None else []
    for name in ["*"] if names is None else listed(names):
        matches = [place_of(module, name)]
        if is_pattern(name):
            matches = [place for place in places(module) if fnmatchcase(place.path, name)]
        before = len(chosen)
        for _, owner, leaf in filter(None, matches):
            own = vars(owner).get(ATTRIBUTE, {}).get(leaf)
            chosen += [own] if own else by_tensor.get(id(own_parameters(owner).get(leaf)), [])
        if len(chosen) == before and names is not None:
            raise ValueError(
                f"{name!r} is not constrained. These are: {list(constraints(module))}."
            )
    tied = [other for record in chosen for other in by_tensor.get(id(record.tensor), [])]
    for orphan in (record for record in chosen if record.tensor is None):
        # Pruning and parametrizing keep the tensor nearby, under another name.
        nearby = records_in(orphan.module() or module)
        tied += [
            other for other in nearby if not other.is_named and other.manifold is orphan.manifold
        ]
    detached = set()
    for record in {*chosen, *tied}:
        getattr(record.module(), ATTRIBUTE, {}).pop(record.name, None)
        detached |= curvatures.detach(record.module(), record.name)
        registry.remove(record)
    curvatures.reattach(detached, module)
    return module


def constraints(module: nn.Module) -> dict[str, geoopt.Manifold]:
    """Return the manifold of each constrained parameter and `ManifoldParameter`, by name."""
    return {target.name: target.manifold for target in constrained_weights(module)}


def violations(module: nn.Module) -> dict[str, float]:
    """Return how far each parameter in `constraints(module)` is from its manifold.

    The figure is relative: `|‖x‖ / radius − 1|` for the worst point on a Sphere, the same for σ₁ on
    a SpectralSphere, and the largest entry of `|XᵀX − I|` on Stiefel and Grassmann.
    """
    return {target.name: violation(target) for target in constrained_weights(module)}


def violation(target: Target) -> float:
    param = target.param.detach()
    with geometry_settings():
        x = whole_layout(param, target.view).unwrap(param).to(working_dtype(param.dtype))
        return float(as_cautious(target.manifold).defect(x).max() if all_finite(x) else "nan")


def constrained_weights(module: nn.Module) -> Iterator[Target]:
    require_module(module)
    for record in records_in(module):
        if record.is_orphan:
            raise record.missing_error()
    by_tensor = registry.by_tensor()
    for name, param in module.named_parameters():
        if id(param) in by_tensor:
            record = by_tensor[id(param)][0]
            view = record.view(param)
            yield Target(name, param, record.manifold, view, record.padding_row, record.moved)
        elif isinstance(param, geoopt.ManifoldParameter):
            yield Target(name, param, param.manifold, View.reshaping(param.shape, param.shape))
