"""Get more than a gradient from an ordinary closure: a Hessian product, or its loss alone."""

import inspect
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from .._private import global_forward_pre_hooks, own_buffers
from .._settings import Shared

_GRAD: Any = Tensor.grad


def _is_backward(function: Callable) -> bool:
    return function is Tensor.backward or function is torch.autograd.backward


@Shared
@contextmanager
def twice_differentiable() -> Iterator[None]:
    """Choose the implementations that have second derivatives."""
    with ExitStack() as stack:
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        # cuDNN's recurrent layers have none either.
        stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
        torch.backends.cudnn.enabled = False
        yield


_WATCHING: ContextVar["Buffers"] = ContextVar("buffers")
_ABOUT_GLOBAL_HOOKS = "ignore", re.compile("Using `torch.compile.module.` when"), Warning, None, 0


def _note_module(module: nn.Module, _: Any) -> None:
    if not torch.compiler.is_compiling() and (buffers := _WATCHING.get(None)) is not None:
        buffers.add(module)


@Shared
@contextmanager
def _modules_noted() -> Iterator[None]:
    # A registered hook gets a new key each time, for which a compiled model would compile again.
    global_forward_pre_hooks()[-1] = _note_module
    # `catch_warnings` would make Python forget which warnings it has shown, and show them again.
    filters: Any = warnings.filters
    filters.insert(0, _ABOUT_GLOBAL_HOOKS)
    try:
        yield
    finally:
        with suppress(ValueError):
            filters.remove(_ABOUT_GLOBAL_HOOKS)
        global_forward_pre_hooks().pop(-1, None)


class Buffers:
    """Copies of some modules' buffers, such as running statistics, that can be put back."""

    def __init__(self, modules: Iterable[nn.Module] = ()) -> None:
        self.saved: dict[nn.Module, dict[str, tuple[Tensor, Tensor]]] = {}
        for module in modules:
            self.add(module)

    def add(self, module: nn.Module) -> None:
        for inner in () if module in self.saved else module.modules():
            if inner not in self.saved:
                present = own_buffers(inner).items()
                self.saved[inner] = {
                    k: (b, b.clone()) for k, b in present if b is not None and not is_lazy(b)
                }

    def restore(self) -> None:
        for module, buffers in self.saved.items():
            for name, (buffer, value) in buffers.items():
                own_buffers(module)[name] = buffer
                if buffer.layout == torch.strided and not torch.equal(buffer, value):
                    buffer.data.copy_(value)

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Add each module that this thread runs meanwhile, before it runs."""
        token = _WATCHING.set(self)
        try:
            with _modules_noted:
                yield
        finally:
            _WATCHING.reset(token)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Undo what the modules that run meanwhile do to their buffers."""
        try:
            with self.watched():
                yield
        finally:
            self.restore()


class HessianProduct(TorchFunctionMode):
    """Catch each loss as it calls `backward`, and add up its gradient and Hessian product.

    The real backward pass still runs afterwards, so `.grad` and its hooks see nothing unusual.
    """

    def __init__(
        self, params: Sequence[Tensor], vectors: Sequence[Tensor], buffers: Buffers
    ) -> None:
        super().__init__()
        self._params, self._vectors, self.calls = params, vectors, 0
        self._buffers_seen = buffers
        self.reached = [False] * len(params)
        """Whether each parameter was in the graph of any loss."""
        self.gradients = [torch.zeros_like(v) for v in vectors]
        self.products = [torch.zeros_like(v) for v in vectors]

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if _is_backward(func):
            self.calls += 1
            try:
                # Checkpointed layers run again, and on a device they do so in another thread.
                with Buffers(self._buffers_seen.saved).restored():
                    self._differentiate(args[0], kwargs.get("gradient", kwargs.get("grad_tensors")))
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                raise RuntimeError(
                    f"Atlas's probe could not differentiate the loss twice: {error}\nReplace that "
                    "operation, or pass probe_every=None to do without the probe and the radius."
                ) from error
        elif func is Tensor.mul and _is_called_by_a_scaler():
            raise RuntimeError(
                "The closure scales its loss with a GradScaler, which would scale Atlas's trust "
                "radius too. Use bfloat16 autocast, which needs no scaler."
            )
        return func(*args, **kwargs)

    def _differentiate(self, loss: Any, weights: Any) -> None:
        losses = [loss] if isinstance(loss, Tensor) else list(loss)
        given = list(weights) if isinstance(weights, list | tuple) else [weights] * len(losses)
        # With seeds that need a gradient, a once-differentiable function leaves a mark.
        pairs = zip(losses, given, strict=True)
        seeds = [
            (torch.ones_like(y) if w is None else w.detach()).requires_grad_() for y, w in pairs
        ]
        with torch.enable_grad():
            found = torch.autograd.grad(
                losses, self._params, seeds, create_graph=True, allow_unused=True
            )
            gradients = [None if g is None else g.to_dense() for g in found]
        _refuse_marked([g.grad_fn for g in gradients if g is not None])
        self.reached = [seen or g is not None for seen, g in zip(self.reached, found, strict=True)]
        # A gradient that is constant, of a parameter that enters linearly, adds nothing.
        curved = [
            (g, v.to(g))
            for g, v in zip(gradients, self._vectors, strict=True)
            if g is not None and g.requires_grad
        ]
        products: Sequence[Tensor | None] = ()
        if curved:
            outputs, vectors = zip(*curved, strict=True)
            products = torch.autograd.grad(
                outputs, self._params, vectors, retain_graph=True, allow_unused=True
            )
        for totals, parts in ((self.gradients, gradients), (self.products, products)):
            for total, part in zip(totals, parts, strict=False):
                if part is not None:
                    total += part.detach()


def _is_called_by_a_scaler() -> bool:
    frame = inspect.currentframe()
    for _ in range(4):  # this function, the mode, any other mode, and the caller
        if frame is not None and frame.f_globals.get("__name__") == torch.amp.GradScaler.__module__:
            return True
        frame = frame and frame.f_back
    return False


def _refuse_marked(nodes: list[Any]) -> None:
    """Raise an error if a graph holds a node that autograd would skip in silence."""
    seen = set()
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            if node.name() == "torch::autograd::Error":
                raise RuntimeError("a function in it is marked once_differentiable.")
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]


# Inside a compiled function no hook sees the modules, so `LossOnly` guards the commonest buffers.
# Where each normalisation takes its running mean and variance.
_RUNNING_STATISTICS = {
    F.batch_norm: 1,
    F.instance_norm: 1,
    torch.batch_norm_gather_stats_with_counts: 3,
}


class LossOnly(TorchFunctionMode):
    """Run a closure without its backward pass, and leave gradients and running statistics alone."""

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if _is_backward(func) or func == _GRAD.__set__:
            return None
        if func == _GRAD.__get__:
            return _spare(func(*args))  # for the closure to zero or clip as it likes
        if func in _RUNNING_STATISTICS:
            at = _RUNNING_STATISTICS[func]
            args = (*args[:at], *map(_spare, args[at : at + 2]), *args[at + 2 :])
            kwargs = {
                key: _spare(v) if key.startswith("running_") else v for key, v in kwargs.items()
            }
        elif func is Tensor.add_ and torch.compiler.is_compiling() and _counts_a_batch(*args):
            return args[0] + args[1]
        return func(*args, **kwargs)


def _counts_a_batch(counter: Tensor, increment: Any = None) -> bool:
    """Whether an addition in place is the one by which BatchNorm counts its batches."""
    return (
        counter.dtype == torch.int64
        and not counter.ndim
        and type(increment) is int
        and increment == 1
    )


def _spare(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.clone()


class Replay:
    """The state of torch's generators now, so that a later pass can draw the same dropout."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        self._devices = {p.device for p in params if not p.is_cpu}
        self._states = self._read()

    def _read(self) -> list[Tensor]:
        states = [torch.get_device_module(d).get_rng_state(d) for d in self._devices]
        return [torch.get_rng_state(), *states]

    def _write(self, states: list[Tensor]) -> None:
        torch.set_rng_state(states[0])
        for device, state in zip(self._devices, states[1:], strict=True):
            torch.get_device_module(device).set_rng_state(state, device)

    @contextmanager
    def again(self) -> Iterator[None]:
        later = self._read()
        self._write(self._states)
        try:
            yield
        finally:
            self._write(later)
