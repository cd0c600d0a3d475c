"""Look inside the Triton step without a GPU: its launches, its bytes and its machine code.

The first two need Triton's interpreter, which `TRITON_INTERPRET=1` turns on before Triton loads.
"""

import os
import pickle
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

KERNELS = ("prepare", "pool", "stage")


class Launch(NamedTuple):
    kernel: str
    grid: tuple
    args: tuple
    constants: dict[str, Any]


class _Stub:
    def __init__(self, name: str, record: Callable[[Launch], Any]) -> None:
        self._name, self._record = name, record

    def __getitem__(self, grid: tuple) -> Callable:
        return lambda *args, **constants: self._record(Launch(self._name, grid, args, constants))

    def warmup(self, *args: Any, **constants: Any) -> None:
        pass


@contextmanager
def stubbed(record: Callable[[Launch], Any]) -> Iterator[None]:
    """Pass each launch to `record`, and run none. So a first use is not tried, either."""
    from manifold_caution.kernels import tiles

    with ExitStack() as stack:
        stack.enter_context(patch("manifold_caution.optim.base.try_kernel"))
        for name in KERNELS:
            stack.enter_context(patch.object(tiles, name, _Stub(name, record)))
        yield


def bytes_moved(run: Callable[[], Any]) -> int:
    """Return the bytes that the interpreted kernels load and store, tables and all."""
    from triton.runtime.interpreter import InterpreterBuilder

    moved = []

    def counting(name: str, position: int) -> Any:
        plain = getattr(InterpreterBuilder, name)

        def method(builder: Any, *args: Any, **kwargs: Any) -> Any:
            size = args[0].get_element_ty().primitive_bitwidth // 8
            moved.append(int(args[position].data.astype(bool).sum()) * size)
            return plain(builder, *args, **kwargs)

        return patch.object(InterpreterBuilder, name, method)

    with counting("create_masked_load", 1), counting("create_masked_store", 2):
        run()
    return sum(moved)


class Compiled(NamedTuple):
    """One launch's machine code for an H100."""

    vector_accesses: int
    """The loads and stores of 16 bytes."""
    registers: int
    spilled_bytes: int


def compiled(launches: list[Launch]) -> list[Compiled]:
    """Compile launches for sm_90, in a process that does not interpret."""

    done = subprocess.run(
        [sys.executable, "-m", __spec__.name],
        input=pickle.dumps(list(map(tuple, launches))),
        stdout=subprocess.PIPE,
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=Path(__file__).parent.parent,
        check=True,
    )
    return [Compiled(*map(int, line.split())) for line in done.stdout.splitlines()]


def _compile(name: str, grid: tuple, args: tuple, constants: dict[str, Any]) -> None:
    """Go the way of a real launch, with a driver that only says what the device is."""
    import triton
    from triton.backends.compiler import GPUTarget

    from manifold_caution.kernels import tiles

    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
        )
    )
    code = getattr(tiles, name).warmup(*args, **constants, grid=grid).asm
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(code["cubin"])
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.check_output([tool, "--dump-resource-usage", file.name], text=True)
    (registers, stack), *_ = re.findall(r"REG:(\d+) STACK:(\d+)", usage)
    print(len(re.findall(r"(?:ld|st)\.global\S*\.v4\.[bf]32", code["ptx"])), registers, stack)


if __name__ == "__main__":
    for launch in pickle.load(sys.stdin.buffer):
        _compile(*launch)
