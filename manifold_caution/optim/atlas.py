"""Atlas as a torch optimizer."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import plots
from .._private import not_compiled
from .._settings import geometry_settings
from ..atlas import cascade, probe, safeguards
from ..atlas.settings import check_settings
from ..caution import Mask
from ..weights.layouts import is_sharded
from .atlas_step import AtlasStep
from .base import Closure, Group, ManifoldOptimizer
from .closures import Buffers, HessianProduct, LossOnly, Replay, twice_differentiable
from .curvature import Curvatures

_PER_GROUP = ("lr", "weight_decay", "mask")
# The run's progress is kept in every group, where state dicts and distributed checkpoints find it.
_START = {"step": 0, "trace": 0.0, "backoff": 1.0, "rollbacks": 0}
_SUSPICIOUS_BACKOFF = 1e-3
"""After ten rollbacks in a row, it is worth checking that the closure is repeatable."""


class AtlasStats(NamedTuple):
    """What Atlas did in a step."""

    step: int
    phase: int
    """1 is AdaGrad with momentum, 2 the rectified step, and 3 Nesterov."""
    loss: float
    lr: float
    """The first group's rate, after the cosine schedule and the backoff."""
    trace: float
    radius: float
    clamp: float
    """The factor by which the radius shortened the step, or 1."""
    rolled_back: bool
    rollbacks: int
    """How many steps have been rolled back so far."""


class Atlas(ManifoldOptimizer):
    """Horváth's Atlas, with the cautious step: three update rules in turn, inside a trust radius.

    Call `step(closure)`, with a closure that zeroes the gradients, computes the loss of one fixed
    batch, calls `backward()` and returns the loss. Without a closure there can be no probe and no
    rollback: pass `probe_every=None, safe_step=False` to say so. `stats` describes the last step.

    Args:
        lr: The peak of the cosine schedule. A group may have its own, as for `weight_decay` and
            `mask`. The other options are for all groups.
        total_steps: The length of the run. The phases change at 0.2 and 0.8 of it. Later steps
            keep the last phase and the last rate, which is almost zero, and the first one warns.
        weight_decay: Decoupled. It does nothing under a hard constraint.
        mask: As for `CautiousManifold`, whose own mask wins. None gives the published rule.
        probe_every: The steps between two estimates of the Hessian's trace, or None for none.
        min_radius: The floor under the trust radius √trace.
        safe_step: Whether to evaluate the loss again after each step, and undo a bad step.
        tolerance: A step is bad if the loss rises by more than this share of its magnitude.
        lookahead: Whether to go back, every `lookahead_steps`, to the share `lookahead_alpha` of
            the way that those steps have come.
        sam: Whether to take each gradient at distance `sam_rho` up the momentum (CheapSAM).
        seed: Of the probe's random signs.
        process_group: The processes that train one model together, and so share one trace and
            one rollback. By default all of them. False makes this process decide alone.
    """

    stats: AtlasStats | None = None
    process_group: Any = None

    def __init__(
        self,
        params: Any,
        lr: float = 0.01,
        total_steps: int | None = None,
        weight_decay: float = 0.0,
        *,
        mask: Mask = "tangent",
        probe_every: int | None = 10,
        min_radius: float = 0.1,
        safe_step: bool = True,
        tolerance: float = 0.05,
        lookahead: bool = False,
        lookahead_steps: int = 6,
        lookahead_alpha: float = 0.5,
        sam: bool = False,
        sam_rho: float = 0.05,
        seed: int = 0,
        process_group: Any = None,
    ) -> None:
        arguments = dict(locals())
        for name in ("self", "__class__", "params", "process_group"):
            del arguments[name]
        self.process_group = process_group
        super().__init__(params, arguments | _START)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "process_group": self.process_group}

    def add_param_group(self, param_group: Group) -> None:
        shared = {
            key: (self.param_groups or [self.defaults])[0].get(key, self.defaults[key])
            for key in self.defaults
            if key not in _PER_GROUP
        }
        for key in shared.keys() & param_group.keys() - _START.keys():
            if param_group[key] != shared[key]:
                raise ValueError(
                    f"{key} is the same for all of Atlas's groups. Pass it to Atlas itself."
                )
        super().add_param_group({**param_group, **shared})

    def _parse_group(self, group: Group) -> None:
        super()._parse_group(group)
        check_settings(group)

    def _register_group(self, index: int) -> None:
        if any(map(is_sharded, self.param_groups[index]["params"])):
            raise TypeError(
                "Atlas does not work under FSDP2, because its probe needs whole parameters. "
                "Use DistributedDataParallel, or manifold_caution.AdamW."
            )
        super()._register_group(index)

    @staticmethod
    def plot(stats: Sequence[AtlasStats]) -> Any:
        """Draw the `stats` that were collected over a run, and return the matplotlib figure."""
        columns: list[Any] = [np.array(column) for column in zip(*stats, strict=True)]
        table: Any = AtlasStats(*columns)
        curves = table.loss, table.trace, table.radius, table.clamp, table.lr
        return plots.cascade(table.step, table.phase, *curves, table.rolled_back)

    @not_compiled
    def step(self, closure: Closure | None = None) -> Any:
        """Take one step, and return the loss before it."""
        options = self.param_groups[0]
        with geometry_settings():
            ready = self._ready(need_grad=False)
            steps = [AtlasStep(self.state, g, w, mask) for g, w, mask in ready if w.param.numel()]
            steps += [
                AtlasStep(defaultdict(dict), options, w, None) for w in self._frozen_followers
            ]
        if closure is None and not any(group["lr"] for group in self.param_groups):
            for step in steps:  # how distributed checkpoints ask for the state
                step.commit({}, moved=False)
            return None
        if closure is None and (options["probe_every"] or options["safe_step"] or options["sam"]):
            raise TypeError(
                "Atlas needs a closure: call step(closure), where closure() zeroes the gradients, "
                "computes the loss, calls backward() and returns the loss. To step without one, "
                "and so without the probe, the radius and the rollback, build Atlas with "
                "probe_every=None, safe_step=False and sam=False."
            )
        if options["step"] == options["total_steps"]:
            warnings.warn(
                f"Atlas is past total_steps={options['step']}, where its rate is almost zero.",
                stacklevel=2,
            )
        trains = any(step.weight.param.requires_grad for step in steps)
        probing = trains and probe.is_due(options["step"] + 1, options["probe_every"])
        try:
            # Both passes take the same code, or they would draw different dropout.
            with twice_differentiable if probing else nullcontext():
                return self._step(closure, steps, probing)
        except BaseException:
            for step in sorted(steps, key=lambda s: bool(s.weight.manifold_parameters)):
                step.undo()
                step.weight.mark_checked()
            raise
        finally:
            torch.clear_autocast_cache()

    def _step(self, closure: Closure | None, steps: list[AtlasStep], probing: bool) -> Any:
        options, count = self.param_groups[0], self.param_groups[0]["step"] + 1
        replay, trace = Replay([s.weight.param for s in steps]), _scalars(options["trace"])

        def loss_again() -> Any:
            with replay.again(), Buffers().restored():
                return _call(closure, LossOnly())

        trained = [step for step in steps if step.weight.param.requires_grad]
        if options["sam"]:
            # A curvature stays, or its points would be off their manifold.
            fixed = self._curvatures()
            self._ascend([step for step in trained if step.weight.param not in fixed])
        with (buffers := Buffers()).watched():
            if probing:
                loss, estimate = self._probe(closure, trained, count, buffers)
                trace = probe.next_trace(self._mean(estimate), trace)
            else:
                loss = _call(closure, nullcontext())
        if options["sam"]:
            for step in steps:
                step.undo()
            loss = loss_again() if options["safe_step"] else loss
        with geometry_settings():
            curvatures = self._curvatures()
            curvatures.complete_gradients()
        followers = [step for step in steps if step.weight in curvatures.followers]
        steps = [step for step in trained if step.weight.param.grad is not None]
        if not steps:
            return loss

        def follow() -> None:
            by_weight = {step.weight: step for step in followers}
            with geometry_settings():
                followed = curvatures.follow(lambda weight: by_weight[weight].value)
            for weight, value in zip(curvatures.followers, followed, strict=True):
                by_weight[weight].try_value(value)

        radius = probe.trust_radius(trace, options["probe_every"], options["min_radius"])
        share = cascade.cosine(count, options["total_steps"]) * options["backoff"]
        proposal = self._advance(steps, count, trace, radius, share)
        follow()
        accepted, before = True, math.nan if loss is None else _number(loss)
        if options["safe_step"]:
            before, after = self._mean(_scalars([_number(loss), _number(loss_again())])).tolist()
            accepted = safeguards.is_acceptable(before, after, options["tolerance"])
            accepted &= bool(proposal.clamp.isfinite())
            if not math.isfinite(before):
                buffers.restore()  # or a batch of NaN would stay in the running statistics
        moments = dict(zip(steps, proposal.moments, strict=True)) if accepted else {}
        if accepted and options["lookahead"] and count % options["lookahead_steps"] == 0:
            self._look_ahead(moments, curvatures, follow)
        with geometry_settings():
            # Followers come last, to note the curvature as it is left.
            for step in [s for s in steps if s not in followers] + followers:
                step.commit(moments.get(step, {}), moved=accepted)
        self._mask_counts = [
            ([s.weight], s.cautious.counts) for s in steps if s.cautious.counts is not None
        ]

        backoff = safeguards.next_backoff(_scalars(options["backoff"]), _scalars(accepted) > 0)
        if backoff < _SUSPICIOUS_BACKOFF <= options["backoff"]:
            _warn_unless_repeatable(_number(loss), _number(loss_again()), options["tolerance"])
        self.stats = stats = AtlasStats(
            step=count,
            phase=cascade.phase(count, options["total_steps"]),
            loss=before,
            lr=float(options["lr"]) * share,
            trace=trace.item(),
            radius=radius.item(),
            clamp=proposal.clamp.item(),
            rolled_back=not accepted,
            rollbacks=options["rollbacks"] + (not accepted),
        )
        for group in self.param_groups:
            group.update(step=count, trace=stats.trace, rollbacks=stats.rollbacks)
            group["backoff"] = backoff.item()
        return loss

    def _advance(
        self, steps: list[AtlasStep], count: int, trace: Tensor, radius: Tensor, share: float
    ) -> cascade.Proposal:
        """Run the cascade, and put its result in the parameters."""
        options = self.param_groups[0]
        with geometry_settings():
            inputs, backoff = [step.inputs() for step in steps], _scalars(options["backoff"])
            proposal = cascade.propose(
                inputs, count, options["total_steps"], trace, radius, backoff
            )
            for step, displacement in zip(steps, proposal.displacements, strict=True):
                step.advance(displacement, share)
        return proposal

    def _look_ahead(
        self,
        moments: dict[AtlasStep, cascade.Moments],
        curvatures: Curvatures,
        follow: Callable[[], None],
    ) -> None:
        with geometry_settings():
            for step in sorted(moments, key=lambda step: step.weight.param in curvatures):
                moments[step]["slow"] = step.look_ahead(self.param_groups[0]["lookahead_alpha"])
        follow()

    def _ascend(self, steps: list[AtlasStep]) -> None:
        """Move the parameters to where CheapSAM takes its gradient."""
        with geometry_settings():
            spaces, momenta = [s.space for s in steps], [s.moment("exp_avg") for s in steps]
            higher = safeguards.ascent(spaces, momenta, self.param_groups[0]["sam_rho"])
            for step, x in zip(steps, higher, strict=True):
                step.try_value(step.layout.wrap(step.keep_padding(x)))

    def _probe(
        self, closure: Closure | None, steps: list[AtlasStep], count: int, buffers: Buffers
    ) -> tuple[Any, Tensor]:
        """Run the closure, and return its loss and the signed estimate of the Hessian's trace."""
        with geometry_settings():
            hutchinson = probe.Probe(
                [s.cautious for s in steps], self.param_groups[0]["seed"], count
            )
            pairs = zip(steps, hutchinson.vectors, strict=True)
            vectors = [s.layout.wrap(s.space.vector(v)) for s, v in pairs]
        recorder = HessianProduct([s.weight.param for s in steps], vectors, buffers)
        loss = _call(closure, recorder)
        if not recorder.calls and loss is not None:
            raise RuntimeError(
                "The closure did not call backward(), so Atlas has no Hessian to probe."
            )
        for step, seen in zip(steps, recorder.reached, strict=True):
            grad = step.weight.param.grad
            if not seen and grad is not None and step.weight.gradient().any():
                raise RuntimeError(
                    f"{step.weight.name} has a gradient that Atlas's probe cannot see. Zero the "
                    "gradients inside the closure, and checkpoint with use_reentrant=False."
                )
        with geometry_settings():
            found = zip(
                steps, recorder.gradients, recorder.products, hutchinson.vectors, strict=True
            )
            images = [
                s.space.hessian(s.layout.unwrap(g), s.layout.unwrap(h), v) for s, g, h, v in found
            ]
            return loss, hutchinson.estimate(images)

    def _mean(self, values: Tensor) -> Tensor:
        """Average over the processes, so that all take the same step."""
        distributed = torch.distributed
        running = distributed.is_available() and distributed.is_initialized()
        if self.process_group is False or not running:
            return values
        # NCCL takes only tensors on the device.
        device = self.param_groups[0]["params"][0].device
        dtype = torch.float64 if device.type == "cpu" else torch.float32
        values = values.to(dtype, copy=True).to(device)
        distributed.all_reduce(values, group=self.process_group)
        return values.cpu().double() / distributed.get_world_size(self.process_group)


def _scalars(values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.float64, device="cpu")


def _call(closure: Closure | None, mode: AbstractContextManager) -> Any:
    if closure is None:
        return None
    torch.clear_autocast_cache()  # it may hold casts of the weights as they were
    with torch.enable_grad(), mode:
        return closure()


def _warn_unless_repeatable(first: float, second: float, tolerance: float) -> None:
    if abs(second - first) > tolerance * abs(first):
        warnings.warn(
            f"Atlas keeps rolling back, and its closure gave {first:.4g} and then {second:.4g} for "
            "the same weights. Draw the batch, and any noise not from torch's own generator, "
            "outside the closure.",
            stacklevel=2,
        )


def _number(loss: Any) -> float:
    if loss is None:
        raise TypeError(
            "The closure returned None. It must return the loss, for Safe-Step to compare."
        )
    return float(loss.detach() if isinstance(loss, Tensor) else loss)
