"""Weights on a manifold that is itself being trained, as under a learnable curvature.

The points follow the manifold, keeping what `Manifold.to_chart` returns. The loss then depends on
the curvature through the points too, so its gradient gets that term. Without it, the gradient on
the Lorentz model would be that of a move off the hyperboloid.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..caution import State
from ..weights import masters
from ..weights.records import registry
from ..weights.weight import Weight


class Curvatures:
    """The trained manifolds under an optimizer's `weights`, and the weights that follow them."""

    def __init__(self, weights: dict[Tensor, Weight]) -> None:
        self._weights, self._before = weights, dict[Tensor, Tensor]()
        candidates = [w for w in weights.values() if w.manifold_parameters]
        self._frozen = self._frozen_followers()
        parameters = {p for w in (*candidates, *self._frozen) for p in w.manifold_parameters}
        self._trained = parameters & weights.keys()
        """The manifolds' parameters that the optimizer has, including any that move no point."""
        self.followers = [
            w for w in (*candidates, *self._frozen) if self._trained.intersection(w.curvatures)
        ]
        self._watched = list(parameters)
        self._assumed = self._settings()

    def _frozen_followers(self) -> list[Weight]:
        """Return the weights that the optimizer lacks, though it has their curvature."""
        found = {}
        for record in registry.records:
            param = record.tensor
            if param is None or param in self._weights:
                continue
            if not any(p in self._weights for p in record.manifold.parameters()):
                continue
            weight = Weight(param, str(record), record)
            if not any(curvature in self._weights for curvature in weight.curvatures):
                continue
            if param.requires_grad:
                raise RuntimeError(
                    f"This optimizer trains the curvature under {record}, but does not have that "
                    "weight. Give the curvature to the optimizer that has the weight, or freeze "
                    "the weight with requires_grad_(False)."
                )
            found[param] = weight
        return list(found.values())

    def _settings(self) -> list:
        return [p.requires_grad for p in (*self._watched, *(w.param for w in self._frozen))]

    def are_unchanged(self) -> bool:
        """Whether the same tensors are frozen as when this was built."""
        return self._settings() == self._assumed

    def __contains__(self, param: Tensor) -> bool:
        return param in self._trained

    def begin(self) -> None:
        """Note the curvatures as they are before a step."""
        self._before = {p: p.detach().clone() for w in self.followers for p in w.curvatures}

    def complete_gradients(self) -> None:
        """Give each curvature the part of its gradient that comes through the points."""
        trained = [self._weights[param] for param in self._before if param in self._weights]
        for weight in trained:
            weight.indirect_gradient = None
        for weight in self.followers:
            if weight.param.grad is None or weight.param not in self._weights:
                continue
            manifold, layout, gradient = weight.manifold, weight.layout(None), weight.gradient()
            chart = manifold.to_chart(layout.unwrap(weight.param.detach().to(gradient.dtype)))
            with torch.enable_grad():
                points = manifold.from_chart(chart)
            if not points.requires_grad:
                continue
            params = [curvature.param for curvature in trained]
            parts = torch.autograd.grad(points, params, layout.unwrap(gradient), allow_unused=True)
            for curvature, part in zip(trained, parts, strict=True):
                if part is not None:
                    known = curvature.indirect_gradient
                    curvature.indirect_gradient = part if known is None else known + part

    def follow(self, states: Mapping[Tensor, State]) -> None:
        """Carry each follower from its manifold as it was to the present one."""
        values = {w: masters.value_of(w, states.get(w.param, {})) for w in self.followers}
        for weight in self.followers:
            before = [self._before[param] for param in weight.curvatures]
            weight.manifold.keep_valid(before)
        after = {param: param.detach().clone() for param in self._before}
        try:
            for param, value in self._before.items():
                param.copy_(value)
            charts = [w.manifold.to_chart(w.layout(None).unwrap(x)) for w, x in values.items()]
        finally:
            for param, value in after.items():
                param.copy_(value)
        self._before = after
        for (weight, value), chart in zip(values.items(), charts, strict=True):
            value.copy_(weight.layout(None).wrap(weight.manifold.from_chart(chart)))
            masters.write_back([weight], [value], [states.get(weight.param, {})], moved=True)
