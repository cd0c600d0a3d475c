"""Every private name of torch's and Numba's that the package uses.

A new release of either can break only this file. Numba is imported only when it is needed.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree

pytree = _pytree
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


def with_shard(like: Any, shard: Tensor) -> Tensor:
    """Return a DTensor with this shard. `from_local` would move an offloaded one to the device."""
    from torch.distributed.tensor import DTensor

    meta = like._spec.tensor_meta._replace(dtype=shard.dtype)
    spec = type(like._spec)(like.device_mesh, like.placements, meta)
    return DTensor(shard, spec, requires_grad=False)


def flattened_modules(param: Tensor) -> list[tuple[nn.Module, str]]:
    """Return the modules and the names of the parameters that FSDP1 has joined into this one."""
    return [(info.module, info.param_name) for info in getattr(param, "_param_infos", ())]


def is_flattened(param: Tensor) -> bool:
    """Whether FSDP1 has made this parameter a piece of a flat one."""
    return getattr(param, "_fsdp_flattened", False)


# Modules.


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return vars(module).get("_parameters", {})  # which a module lacks until its `__init__`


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


def has_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Whether `Optimizer.__init__` has run. A wrapper around another optimizer often skips it."""
    return all(hasattr(optimizer, name) for name in _HOOKS)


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


def is_only_hook(handle: Any) -> bool:
    return len(handle.hooks_dict_ref()) == 1


def step_without_hooks(optimizer: Any) -> None:
    optimizer._opt_called = True  # or a scheduler would warn that it came first
    step = type(optimizer).step
    (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer)


# Numba.

NO_REFERENCE_COUNTS = {"_nrt": False}


def cached_on_disk(dispatcher: Any, stamp: str) -> Any:
    """Do what Numba's `cache=True` does, but compile afresh if the cache cannot be used.

    What was cached under another `stamp` is out of date.
    """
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
            dispatcher._cache._cache_file._source_stamp = stamp
    return dispatcher


def entry_point(dispatcher: Any, *examples: Any) -> int:
    """Compile a function that returns nothing for arguments like these, and return its address."""
    types = tuple(map(dispatcher.typeof_pyval, examples))
    dispatcher.compile(types)
    compiled = dispatcher.overloads[types]
    return compiled.library.get_pointer_to_function(compiled.fndesc.llvm_cfunc_wrapper_name)


def call_at() -> Any:
    """Return `call(address, arguments)`, by which compiled code calls an `entry_point`."""
    from llvmlite import ir
    from numba import types
    from numba.core import cgutils
    from numba.extending import intrinsic

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        arguments = cgutils.unpack_tuple(builder, values[1])
        kind = ir.FunctionType(context.get_value_type(types.none), [a.type for a in arguments])
        return builder.call(builder.inttoptr(values[0], kind.as_pointer()), arguments)

    return intrinsic(lambda context, address, arguments: (types.none(address, arguments), build))


def pointer_at() -> Any:
    """Return `pointer(address)`, by which compiled code turns an integer into a pointer."""
    from numba import types
    from numba.extending import intrinsic

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(types.voidptr))

    return intrinsic(lambda context, address: (types.voidptr(address), build))
