"""Every private name of torch's and Numba's that the package uses.

A new release of either can break only this file. Numba is imported only when it is needed.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

not_compiled = torch._disable_dynamo
any_autocast_is_on = torch._C._is_any_autocast_enabled


def matmul_precision(backend: str) -> str:
    """Return `torch.backends.<backend>.matmul.fp32_precision`, in a fifth of that one's time."""
    return torch._C._get_fp32_precision_getter(backend, "matmul")


class _Foreach:
    """torch's operations on lists of tensors, such as `foreach.add_`."""

    def copies(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return self.mul(tensors, 1)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return getattr(torch, f"_foreach_{name}")


foreach = _Foreach()


# Tensors.


def version(tensor: Tensor) -> int:
    """Return the count of a tensor's changes in place."""
    return tensor._version


def local_shard(tensor: Any) -> Tensor:
    """Return a DTensor's `to_local()`, without running an operator."""
    return tensor._local_tensor


def after_parameters_are_copied(hook: Callable[[Tensor, Tensor, dict], None]) -> None:
    """Call `hook(original, copy, memo)` whenever `deepcopy` copies a Parameter."""
    plain = nn.Parameter.__deepcopy__

    @wraps(plain)
    def __deepcopy__(self: nn.Parameter, memo: dict) -> nn.Parameter:
        hook(self, copied := plain(self, memo), memo)
        return copied

    nn.Parameter.__deepcopy__ = __deepcopy__  # type: ignore[assignment]


# Modules.


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def own_modules(module: nn.Module) -> dict[str, Any]:
    return module._modules


def uncompiled(module: nn.Module) -> nn.Module:
    """Return the module that a compiled one only forwards to."""
    return getattr(module, "_orig_mod", module)


def load_pre_hooks(module: Any) -> list[Callable]:
    return [wrapper.hook for wrapper in module._load_state_dict_pre_hooks.values()]


def global_forward_pre_hooks() -> dict[int, Callable]:
    return nn.modules.module._global_forward_pre_hooks


# Optimizers.

_HOOKS = [
    f"_optimizer_{action}_{moment}_hooks"
    for action in ("step", "state_dict", "load_state_dict")
    for moment in ("pre", "post")
]


def share_hooks(owner: torch.optim.Optimizer, other: torch.optim.Optimizer) -> None:
    """Give `other` the very hooks of `owner`, to which its own are added."""
    for name in _HOOKS:
        getattr(owner, name).update(getattr(other, name, {}))
        setattr(other, name, getattr(owner, name))


@contextmanager
def hooks_set_aside(optimizer: Any, action: str) -> Iterator[list[list[Callable]]]:
    """Yield the hooks that come before and after an `action`, which torch will then not run."""
    dicts = [
        getattr(optimizer, f"_optimizer_{action}_{moment}_hooks") for moment in ("pre", "post")
    ]
    saved = [dict(hooks) for hooks in dicts]
    for hooks in dicts:
        hooks.clear()
    try:
        yield [list(hooks.values()) for hooks in saved]
    finally:
        for hooks, entries in zip(dicts, saved, strict=True):
            hooks.update(entries)


def step_without_hooks(optimizer: Any) -> None:
    optimizer._opt_called = True  # or a scheduler would warn that it came first
    step = type(optimizer).step
    (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer)


# Numba.

NO_REFERENCE_COUNTS = {"_nrt": False}


def cached_on_disk(dispatcher: Any) -> Any:
    """Do what Numba's `cache=True` does, but compile afresh if the cache cannot be used."""
    from numba.core.caching import FunctionCache

    class Cache(FunctionCache):
        def load_overload(self, *args: Any) -> Any:
            try:
                return super().load_overload(*args)
            except Exception:  # a damaged file can raise nearly anything as it is unpickled
                with suppress(OSError):
                    self.flush()
                return None

        def save_overload(self, *args: Any) -> None:
            with suppress(Exception):
                super().save_overload(*args)

    if hasattr(dispatcher, "py_func"):  # with NUMBA_DISABLE_JIT it is a plain function
        with suppress(RuntimeError):  # no folder is writable
            dispatcher._cache = Cache(dispatcher.py_func)
    return dispatcher
