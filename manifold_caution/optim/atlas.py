"""Atlas as a torch optimizer."""

import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import plots
from .._private import foreach, not_compiled
from .._settings import step_settings
from ..atlas import cascade, probe, safeguards
from ..atlas.settings import check_settings
from ..batches import Method, Stack
from ..caution import WHOLE, CautiousStep, MaskChoice, State
from ..weights import masters
from ..weights.layouts import is_sharded
from ..weights.weight import Group, Weight
from .base import Closure, ManifoldOptimizer
from .closures import Buffers, HessianProduct, LossOnly, Replay, twice_differentiable
from .step import Step, completed, start_state

_PER_GROUP = ("lr", "weight_decay", "mask")
# The run's progress is kept in every group, where state dicts and distributed checkpoints find it.
_START = {"step": 0, "trace": 0.0, "backoff": 1.0, "rollbacks": 0}
_SUSPICIOUS_BACKOFF = 1e-3
"""After ten rollbacks in a row, it is worth checking that the closure is repeatable."""


class AtlasStats(NamedTuple):
    """What Atlas did in a step."""

    step: int
    """Its number, from 1."""
    phase: int
    """1 is AdaGrad with momentum, 2 the rectified step, and 3 Nesterov."""
    loss: float
    """The loss before the step."""
    lr: float
    """The first group's rate, after the cosine schedule and the backoff."""
    trace: float
    """The last probe's estimate of the Hessian's trace."""
    radius: float
    """The limit on the step's length."""
    clamp: float
    """The factor by which the radius shortened the step, or 1."""
    rolled_back: bool
    """Whether Safe-Step undid it."""
    rollbacks: int
    """How many steps have been rolled back so far."""


class Trial:
    """Lets weights take trial values, with copies of their `states`, until those are committed."""

    def __init__(self, weights: list[Weight], states: dict[Tensor, State], undoable: bool) -> None:
        self.weights, self._committed = weights, states
        self._params = [weight.param for weight in weights]
        self._originals = foreach.copies(self._params) if undoable and weights else ()
        self._begin()

    def _begin(self) -> None:
        self.states = {param: dict(self._committed.get(param, {})) for param in self._params}
        for state in self.states.values() if self._originals else ():
            if "master" in state:
                state["master"] = state["master"].clone()
        self.has_moved = False

    def step_of(self, stack: Stack) -> Step:
        return Step(stack, [self.states[weight.param] for weight in stack.weights])

    def undo(self) -> None:
        if self.has_moved and self._originals:
            with torch.no_grad():
                foreach.copy_(self._params, self._originals)
            for weight in self.weights:
                weight.mark_checked()
        self._begin()

    def commit(self, own: dict[Tensor, Weight]) -> None:
        for param, state in self.states.items():
            if state and param in own:
                self._committed[param].update(state)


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
        mask: MaskChoice = "tangent",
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

    def _method(self, group: Group) -> Method:
        return Method()

    def _stacks(self, name: str, moves: Callable[[Tensor], bool]) -> list[Stack]:
        batches = self._plan(name, lambda params: [moves(p) or None for p in params])
        return [batch for batch in batches if isinstance(batch, Stack)]

    @not_compiled
    def step(self, closure: Closure | None = None) -> Any:
        """Take one step, and return the loss before it."""
        options = self.param_groups[0]
        with step_settings():
            stacks = self._stacks("trained", lambda param: param.requires_grad)
            weights = [weight for stack in stacks for weight in stack.weights]
            movable = list(dict.fromkeys([*weights, *self._curvatures.followers]))
            trial = Trial(movable, self.state, undoable=closure is not None)
            if closure is None and not any(group["lr"] for group in self.param_groups):
                for step in map(trial.step_of, stacks):  # how distributed checkpoints ask for it
                    self._start_state(step)
                    step.finish(moved=False)
                return trial.commit(self._weights)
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
        # Until a step has been kept, a trace of zero may only mean that a batch was not finite.
        is_unknown = not options["trace"] and options["rollbacks"] == options["step"]
        count = 1 if is_unknown else options["step"] + 1
        probing = bool(stacks) and probe.is_due(count, options["probe_every"])
        try:
            # Both passes take the same code, or they would draw different dropout.
            with twice_differentiable if probing else nullcontext():
                return self._step(closure, stacks, trial, probing)
        except BaseException:
            trial.undo()
            raise
        finally:
            torch.clear_autocast_cache()

    def _step(
        self, closure: Closure | None, stacks: list[Stack], trial: Trial, probing: bool
    ) -> Any:
        options, count = self.param_groups[0], self.param_groups[0]["step"] + 1
        replay = Replay([] if closure is None else [weight.param for weight in trial.weights])
        trace = _scalars(options["trace"])

        def loss_again() -> Any:
            with replay.again(), Buffers().restored():
                return _call(closure, LossOnly())

        # The probe's signs are drawn weight by weight, in the order of the groups.
        probed = self._alone(stacks, trial) if probing else []
        if options["sam"]:
            self._ascend(stacks, trial)
        with (buffers := Buffers()).watched():
            if probing:
                loss, estimate = self._probe(closure, probed, count, buffers)
                trace = probe.next_trace(self._mean(estimate), trace)
            else:
                loss = _call(closure, nullcontext())
        if options["sam"]:
            trial.undo()
            loss = loss_again() if options["safe_step"] else loss
        radius = probe.trust_radius(trace, options["probe_every"], options["min_radius"])
        share = cascade.cosine(count, options["total_steps"]) * options["backoff"]
        with step_settings():
            trained = {param for stack in stacks for param in stack.params}
            if not (stacks := self._stacks("step", lambda p: p.grad is not None and p in trained)):
                return loss
            clamp = self._advance(stacks, trial, count, trace, radius, share)
        accepted, before = True, math.nan if loss is None else _number(loss)
        if options["safe_step"]:
            before, after = self._mean(_scalars([_number(loss), _number(loss_again())])).tolist()
            accepted = safeguards.is_acceptable(before, after, options["tolerance"])
            accepted &= math.isfinite(clamp)
            if not math.isfinite(before):
                buffers.restore()  # or a batch of NaN would stay in the running statistics
        if not accepted:
            trial.undo()
            self._outcomes = [(stack, did._replace(moves=None)) for stack, did in self._outcomes]
        elif options["lookahead"] and count % options["lookahead_steps"] == 0:
            self._look_ahead(stacks, trial)
        trial.commit(self._weights)
        trial.has_moved = False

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
            clamp=clamp,
            rolled_back=not accepted,
            rollbacks=options["rollbacks"] + (not accepted),
        )
        for group in self.param_groups:
            group.update(step=count, trace=stats.trace, rollbacks=stats.rollbacks)
            group["backoff"] = backoff.item()
        return loss

    def _start_state(self, step: Step) -> None:
        start_state(cascade.Cascade(0, 1, _scalars(0), WHOLE), step.values, step.states)
        for state, value in zip(step.states, step.values, strict=True):
            if self.param_groups[0]["lookahead"] and "slow" not in state:
                state["slow"] = value.detach().clone()

    def _advance(
        self,
        stacks: list[Stack],
        trial: Trial,
        count: int,
        trace: Tensor,
        radius: Tensor,
        share: float,
    ) -> float:
        """Run the cascade, put its result in the weights, and return the radius's factor."""
        self._curvatures.begin()
        self._curvatures.complete_gradients()
        steps, directions, squares = list(map(trial.step_of, stacks)), [], []
        for step in steps:
            stack = step.stack
            rule = cascade.Cascade(count, self.param_groups[0]["total_steps"], trace, stack.parts)
            self._start_state(step)
            step.set_gradients(stack.gradients())
            directions.append(completed(step.direction(step.propose(rule))))
            square = stack.parts.total(step.space.squared_norm(directions[-1])).sum()
            squares.append(square * (float(stack.group["lr"]) * share) ** 2)
        clamp = cascade.clamp(probe.total_on_host(squares).sqrt(), radius).item()
        trial.has_moved = True
        for step, direction in zip(steps, directions, strict=True):
            if lr := float(step.stack.group["lr"]) * share:
                completed(step.move(direction * (-lr * clamp), lr * self._decay(step.stack)))
            step.finish(moved=bool(lr))
        self._curvatures.follow(trial.states)
        self._outcomes = [(step.stack, step.outcome) for step in steps]
        return clamp

    def _look_ahead(self, stacks: list[Stack], trial: Trial) -> None:
        """Move back towards the slow weights, and make the result the new ones."""
        with step_settings():
            for step in map(trial.step_of, stacks):
                slow = step.stack.see([state["slow"] for state in step.states])
                if step.stack.weights[0].manifold_parameters:
                    slow = step.stack.manifold.projx(slow)  # the manifold may have changed since
                slow = step.space.towards(slow, 1 - self.param_groups[0]["lookahead_alpha"])
                step.replace_in_state("slow", slow := step.keep_padding(slow))
                step.stack.write(step.values, slow)
                step.finish(moved=True)
            self._curvatures.follow(trial.states)

    def _ascend(self, stacks: list[Stack], trial: Trial) -> None:
        """Move the weights to where CheapSAM takes its gradient."""
        with step_settings():
            # A curvature stays, or its points would be off their manifold.
            steps = [trial.step_of(s) for s in stacks if s.weights[0].param not in self._curvatures]
            for step in steps:
                self._start_state(step)
            momenta = [s.stack.see([state["exp_avg"] for state in s.states]) for s in steps]
            higher = safeguards.ascent(
                [s.space for s in steps], momenta, self.param_groups[0]["sam_rho"]
            )
            trial.has_moved = True
            for step, x in zip(steps, higher, strict=True):
                step.stack.write(step.values, step.keep_padding(x))
                step.finish(moved=True)

    def _alone(self, stacks: list[Stack], trial: Trial) -> list[Step]:
        """Return a step for each of the stacks' weights, from a copy of its present value."""
        found = {w.param: (s.group, s.mask, [w]) for s in stacks for w in s.weights}
        steps = []
        with step_settings():
            for param in (p for group in self.param_groups for p in group["params"] if p in found):
                weight, state = self._weights[param], trial.states[param]
                stack = Stack(*found[param], weight.layout(None))
                steps.append(Step(stack, [state], [masters.value_of(weight, state).clone()]))
        return steps

    def _probe(
        self, closure: Closure | None, steps: list[Step], count: int, buffers: Buffers
    ) -> tuple[Any, Tensor]:
        """Run the closure, and return its loss and the signed estimate of the Hessian's trace."""
        weights = [step.stack.weights[0] for step in steps]
        with step_settings():
            points = [CautiousStep(step.space, step.stack.mask) for step in steps]
            hutchinson = probe.Probe(points, self.param_groups[0]["seed"], count)
            pairs = zip(steps, hutchinson.vectors, strict=True)
            vectors = [step.stack.split(step.space.vector(v))[0] for step, v in pairs]
        recorder = HessianProduct([weight.param for weight in weights], vectors, buffers)
        loss = _call(closure, recorder)
        if not recorder.calls and loss is not None:
            raise RuntimeError(
                "The closure did not call backward(), so Atlas has no Hessian to probe."
            )
        for weight, seen in zip(weights, recorder.reached, strict=True):
            if not seen and weight.param.grad is not None and weight.gradient().any():
                raise RuntimeError(
                    f"{weight.name} has a gradient that Atlas's probe cannot see. Zero the "
                    "gradients inside the closure, and checkpoint with use_reentrant=False."
                )
        with step_settings():
            found = zip(
                steps, recorder.gradients, recorder.products, hutchinson.vectors, strict=True
            )
            images = [
                s.space.hessian(s.stack.see([g]), s.stack.see([h]), v) for s, g, h, v in found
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
