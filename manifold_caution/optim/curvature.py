"""Weights on a manifold that is itself being trained, as under a learnable curvature.

The points follow the manifold, keeping what `Manifold.to_chart` returns. The loss then depends on
the curvature through the points too, so its gradient gets that term. Without it, the gradient on
the Lorentz model would be that of a move off the hyperboloid.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ..weights.weight import Weight


class Curvatures:
    """The trained manifolds under an optimizer's `weights`, as they were before a step.

    `frozen_followers` are frozen weights on those manifolds, which the optimizer was not given.
    """

    def __init__(self, weights: dict[Tensor, Weight], frozen_followers: Iterable[Weight]) -> None:
        self._weights = weights
        candidates = [w for w in (*weights.values(), *frozen_followers) if w.manifold_parameters]
        self.trained = {p for w in candidates for p in w.manifold_parameters if p in weights}
        """The manifolds' parameters that the optimizer has, including any that move no point."""
        self.followers = [w for w in candidates if self.trained.intersection(w.curvatures)]
        self._before = {p: p.detach().clone() for w in self.followers for p in w.curvatures}

    def __contains__(self, param: Tensor) -> bool:
        return param in self.trained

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

    def follow(self, value_of: Callable[[Weight], Tensor]) -> list[Tensor]:
        """Return each follower's value, carried from the manifold as it was to the present one."""
        for weight in self.followers:
            before = [self._before[param] for param in weight.curvatures]
            weight.manifold.keep_valid(before)
        after = {param: param.detach().clone() for param in self._before}
        try:
            for param, value in self._before.items():
                param.copy_(value)
            charts = [
                w.manifold.to_chart(w.layout(None).unwrap(value_of(w))) for w in self.followers
            ]
        finally:
            for param, value in after.items():
                param.copy_(value)
        self._before = after
        pairs = zip(self.followers, charts, strict=True)
        return [w.layout(None).wrap(w.manifold.from_chart(chart)) for w, chart in pairs]
