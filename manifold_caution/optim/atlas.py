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
from .._settings import geometry
from ..atlas import cascade, probe, safeguards
from ..atlas.settings import check_settings
from ..caution import Mask
from ..weights.layouts import is_sharded
from .base import Closure, Group, ManifoldOptimizer
from .closures import Buffers, HessianProduct, LossOnly, Replay, twice_differentiable
from .curvature import Curvatures
from .member import Member

_PER_GROUP = ("lr", "weight_decay", "mask")
# The run's progress is kept in every group, where state dicts and distributed checkpoints find it.
_START = {"step": 0, "trace": 0.0, "backoff": 1.0, "rollbacks": 0}
_SUSPECT = 1e-3
"""A backoff at which it is worth asking whether the closure itself is to blame."""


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
        process_group: The processes that train one model together, and so share one trace and one
            verdict. By default all of them. False makes this process decide alone.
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

    def _admit(self, index: int) -> None:
        if any(map(is_sharded, self.param_groups[index]["params"])):
            raise TypeError(
                "Atlas does not work under FSDP2, because its probe needs whole parameters. "
                "Use DistributedDataParallel, or manifold_caution.AdamW."
            )
        super()._admit(index)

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
        with geometry():
            ready = self._ready(need_grad=False)
            members = [Member(self.state, g, w, mask) for g, w, mask in ready if w.param.numel()]
            members += [Member(defaultdict(dict), options, w, None) for w in self._outsiders]
        if closure is None and not any(group["lr"] for group in self.param_groups):
            for member in members:  # how distributed checkpoints ask for the state
                member.commit({}, moved=False)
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
        trains = any(member.weight.param.requires_grad for member in members)
        probing = trains and probe.is_due(options["step"] + 1, options["probe_every"])
        try:
            # Both passes take the same code, or they would draw different dropout.
            with twice_differentiable if probing else nullcontext():
                return self._step(closure, members, probing)
        except BaseException:
            for member in sorted(members, key=lambda m: bool(m.weight.manifold_parameters)):
                member.show(None)
                member.weight.mark_checked()
            raise
        finally:
            torch.clear_autocast_cache()

    def _step(self, closure: Closure | None, members: list[Member], probing: bool) -> Any:
        options, step = self.param_groups[0], self.param_groups[0]["step"] + 1
        replay, trace = Replay([m.weight.param for m in members]), _scalars(options["trace"])

        def loss_again() -> Any:
            with replay.again(), Buffers().restored():
                return _call(closure, LossOnly())

        trained = [member for member in members if member.weight.param.requires_grad]
        if options["sam"]:
            # A curvature stays, or its points would be off their manifold.
            fixed = self._curvatures()
            self._climb([member for member in trained if member.weight.param not in fixed])
        with (buffers := Buffers()).watched():
            if probing:
                loss, estimate = self._probe(closure, trained, step, buffers)
                trace = probe.next_trace(self._mean(estimate), trace)
            else:
                loss = _call(closure, nullcontext())
        if options["sam"]:
            for member in members:
                member.show(None)
            loss = loss_again() if options["safe_step"] else loss
        with geometry():
            curvatures = self._curvatures()
            curvatures.complete_gradients()
        followers = [member for member in members if member.weight in curvatures.followers]
        members = [member for member in trained if member.weight.param.grad is not None]
        if not members:
            return loss

        def follow() -> None:
            by_weight = {member.weight: member for member in followers}
            with geometry():
                followed = curvatures.follow(lambda weight: by_weight[weight].value)
            for weight, value in zip(curvatures.followers, followed, strict=True):
                by_weight[weight].show(value)

        radius = probe.trust_radius(trace, options["probe_every"], options["min_radius"])
        share = cascade.cosine(step, options["total_steps"]) * options["backoff"]
        proposal = self._advance(members, step, trace, radius, share)
        follow()
        accepted, before = True, math.nan if loss is None else _number(loss)
        if options["safe_step"]:
            before, after = self._mean(_scalars([_number(loss), _number(loss_again())])).tolist()
            accepted = safeguards.is_acceptable(before, after, options["tolerance"])
            accepted &= bool(proposal.clamp.isfinite())
            if not math.isfinite(before):
                buffers.restore()  # or a batch of NaN would stay in the running statistics
        moments = dict(zip(members, proposal.moments, strict=True)) if accepted else {}
        if accepted and options["lookahead"] and step % options["lookahead_steps"] == 0:
            self._look_ahead(moments, curvatures, follow)
        with geometry():
            # Followers come last, to note the curvature as it is left.
            for member in [m for m in members if m not in followers] + followers:
                member.commit(moments.get(member, {}), moved=accepted)
        self._tallies = [([m.weight], m.step.counts) for m in members if m.step.counts is not None]

        backoff = safeguards.next_backoff(_scalars(options["backoff"]), _scalars(accepted) > 0)
        if backoff < _SUSPECT <= options["backoff"]:
            _warn_unless_repeatable(_number(loss), _number(loss_again()), options["tolerance"])
        self.stats = stats = AtlasStats(
            step=step,
            phase=cascade.phase(step, options["total_steps"]),
            loss=before,
            lr=float(options["lr"]) * share,
            trace=trace.item(),
            radius=radius.item(),
            clamp=proposal.clamp.item(),
            rolled_back=not accepted,
            rollbacks=options["rollbacks"] + (not accepted),
        )
        for group in self.param_groups:
            group.update(step=step, trace=stats.trace, rollbacks=stats.rollbacks)
            group["backoff"] = backoff.item()
        return loss

    def _advance(
        self, members: list[Member], step: int, trace: Tensor, radius: Tensor, share: float
    ) -> cascade.Proposal:
        """Run the cascade, and show the model where it leads."""
        options = self.param_groups[0]
        with geometry():
            slots, backoff = [member.slot() for member in members], _scalars(options["backoff"])
            proposal = cascade.propose(slots, step, options["total_steps"], trace, radius, backoff)
            for member, displacement in zip(members, proposal.displacements, strict=True):
                member.advance(displacement, share)
        return proposal

    def _look_ahead(
        self,
        moments: dict[Member, cascade.Moments],
        curvatures: Curvatures,
        follow: Callable[[], None],
    ) -> None:
        with geometry():
            for member in sorted(moments, key=lambda member: member.weight.param in curvatures):
                moments[member]["slow"] = member.look_ahead(self.param_groups[0]["lookahead_alpha"])
        follow()

    def _climb(self, members: list[Member]) -> None:
        with geometry():
            spaces, momenta = (
                [m.step.space for m in members],
                [m.moment("exp_avg") for m in members],
            )
            higher = safeguards.ascent(spaces, momenta, self.param_groups[0]["sam_rho"])
            for member, x in zip(members, higher, strict=True):
                member.show(member.layout.wrap(member.move.keep_padding(x)))

    def _probe(
        self, closure: Closure | None, members: list[Member], step: int, buffers: Buffers
    ) -> tuple[Any, Tensor]:
        """Run the closure, and return its loss and the signed estimate of the Hessian's trace."""
        with geometry():
            draw = probe.Probe([m.step for m in members], self.param_groups[0]["seed"], step)
            pairs = zip(members, draw.vectors, strict=True)
            vectors = [m.layout.wrap(m.step.space.vector(v)) for m, v in pairs]
        caught = HessianProduct([m.weight.param for m in members], vectors, buffers)
        loss = _call(closure, caught)
        if not caught.calls and loss is not None:
            raise RuntimeError(
                "The closure did not call backward(), so Atlas has no Hessian to probe."
            )
        for member, seen in zip(members, caught.reached, strict=True):
            grad = member.weight.param.grad
            if not seen and grad is not None and member.weight.gradient().any():
                raise RuntimeError(
                    f"{member.weight.name} has a gradient that Atlas's probe cannot see. Zero the "
                    "gradients inside the closure, and checkpoint with use_reentrant=False."
                )
        with geometry():
            found = zip(members, caught.gradients, caught.products, draw.vectors, strict=True)
            images = [
                m.step.space.hessian(m.layout.unwrap(g), m.layout.unwrap(h), v)
                for m, g, h, v in found
            ]
            return loss, draw.estimate(images)

    def _mean(self, values: Tensor) -> Tensor:
        """Average over the processes, so that all take the same step."""
        distributed = torch.distributed
        running = distributed.is_available() and distributed.is_initialized()
        if self.process_group is False or not running:
            return values
        # NCCL takes only tensors on the device.
        device = self.param_groups[0]["params"][0].device
        values = values.to(torch.float64 if device.type == "cpu" else torch.float32, copy=True).to(
            device
        )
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
