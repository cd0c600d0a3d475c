"""Residuals in the user's form, as one flat real vector."""

from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from ..._arguments import as_tensor
from ...manifolds.linalg import real_view
from ..variables import Variables


def _parts(output: Any, batch_dims: int) -> tuple[list[Tensor], bool]:
    """Return the residuals' tensors, and whether there are several. Numbers in a list make one."""
    if not isinstance(output, tuple | list):
        return [as_tensor(output, "fun's result")], False
    if not any(isinstance(part, Tensor) or np.ndim(part) for part in output):
        return [as_tensor(output, "fun's result")], False
    parts = [as_tensor(part, "Each part of fun's result") for part in output]
    if any(part.ndim != batch_dims for part in parts):
        return parts, True
    return [torch.stack(torch.broadcast_tensors(*parts), -1)], False


class ResidualForm:
    """The shapes of the residuals, as the first call gave them.

    Attributes:
        shapes: Each part's in one problem, and whether it is complex.
        lengths: Each part's real entries.
        length: The number of real entries. A complex residual has two, side by side.
        count: The number of residuals.
        eps: The precision of the coarsest part.
    """

    def __init__(self, output: Any, variables: Variables) -> None:
        self._variables = variables
        batch_shape, lead = variables.batch_shape, variables.batch_dims
        parts, self._several = _parts(output, lead)
        for shape in (tuple(part.shape) for part in parts if part.shape[:lead] != batch_shape):
            raise ValueError(
                f"With batch=True, fun's residuals need a leading axis of {batch_shape[0]} "
                f"problems, but have shape {shape}."
            )
        self._forms = [(tuple(part.shape), part.is_complex()) for part in parts]
        self.shapes = [(shape[lead:], is_complex) for shape, is_complex in self._forms]
        self._dtypes = [part.dtype for part in parts]
        counts = [part.shape[lead:].numel() for part in parts]
        self.lengths = [n * (1 + p.is_complex()) for n, p in zip(counts, parts, strict=True)]
        self.length, self.count = sum(self.lengths), sum(counts)
        if not self.length:
            raise ValueError("fun returned no residuals.")
        self.eps = max(torch.finfo(dtype).eps for dtype in self._dtypes)
        self._is_complex = np.repeat([part.is_complex() for part in parts], counts)

    def parts(self, output: Any) -> list[Tensor]:
        """Return the real tensors that `fun`'s result holds."""
        parts = _parts(output, self._variables.batch_dims)[0]
        if (forms := [(tuple(p.shape), p.is_complex()) for p in parts]) != self._forms:
            raise ValueError(
                f"fun's residuals changed shape, from {_shown(self._forms)} to {_shown(forms)}. "
                "They must be the same at every point: set those that do not apply to zero."
            )
        return [real_view(part.to_dense()) for part in parts]

    def flatten(self, output: Any) -> Tensor:
        like, pairs = self._variables.given, zip(self.parts(output), self.lengths, strict=True)
        parts = [part.reshape(*like.shape[:-1], length).to(like) for part, length in pairs]
        return torch.cat(parts, -1) if len(parts) > 1 or not parts[0].requires_grad else parts[0]

    def to_user(self, flat: Tensor) -> Any:
        parts: list[Any] = []
        for part, (shape, is_complex), dtype in zip(
            flat.split(self.lengths, -1), self._forms, self._dtypes, strict=True
        ):
            part = torch.view_as_complex(part.reshape(-1, 2).clone()) if is_complex else part
            part = part.reshape(shape).to(dtype, copy=True)
            parts.append(part.numpy() if self._variables.numpy else part)
        return tuple(parts) if self._several else parts[0]

    @cached_property
    def owners(self) -> np.ndarray:
        """The residual to which each real entry belongs."""
        return np.repeat(np.arange(self.count), 1 + self._is_complex)

    def complex_pattern(self, real: Any) -> Any:
        """Turn a pattern of real entries into the user's, with one place for a complex number."""
        blocks = self._variables.blocks
        sizes = [block.length // (1 + block.is_complex) for block in blocks]
        columns = np.repeat([block.is_complex for block in blocks], sizes)
        return (abs(_splitter(self._is_complex)) @ real @ abs(_splitter(columns)).T).tocsr() != 0

    def real_matrix(self, given: Any, name: str, pattern: bool = False) -> Any:
        """Return the user's Jacobian, or its `pattern`, with real entries as rows and columns.

        A complex one is the derivative of a holomorphic function.
        """
        variables = self._variables
        sizes = [block.length // (1 + block.is_complex) for block in variables.blocks]
        if len(sizes) > 1 and variables.is_nested(given):
            pairs = zip(variables.pair(given, name), sizes, strict=True)
            blocks = [self._matrix(part, size, name) for (_, part), size in pairs]
            dense = all(isinstance(block, np.ndarray) for block in blocks)
            matrix = np.hstack(blocks) if dense else scipy.sparse.hstack(blocks, format="csr")
        else:
            matrix = self._matrix(given, sum(sizes), name)
        matrix = scipy.sparse.csr_array(matrix != 0).astype(float) if pattern else matrix
        if self.count == self.length and sum(sizes) == variables.length:
            return matrix.real
        complex_columns = np.repeat([block.is_complex for block in variables.blocks], sizes)
        left, right = _splitter(self._is_complex).conj().T, _splitter(complex_columns)
        return abs(left) @ matrix @ abs(right) if pattern else (left @ matrix @ right).real

    def _matrix(self, given: Any, columns: int, name: str) -> Any:
        if isinstance(given, Tensor) and given.layout != torch.strided:
            entries = given.detach().cpu().to_sparse_coo().coalesce()
            data = entries.values().numpy(), tuple(entries.indices().numpy())
            given = scipy.sparse.coo_array(data, shape=given.shape)
        if scipy.sparse.issparse(given):
            matrix = scipy.sparse.csr_array(given)
        else:
            matrix = as_tensor(given, name).numpy(force=True)
            # A Jacobian may keep the axes of the residuals and of the variable.
            rows = np.cumprod((1, *matrix.shape))
            if matrix.size == self.count * columns and self.count in rows:
                matrix = matrix.reshape(self.count, columns)
        if matrix.shape != (self.count, columns):
            raise ValueError(
                f"{name} has shape {matrix.shape}, but needs a row for each residual and a column "
                f"for each entry of x: {(self.count, columns)}."
            )
        return matrix.astype(np.result_type(matrix.dtype, np.float64))


def _splitter(is_complex: np.ndarray) -> Any:
    """Return the matrix that makes numbers out of their real and imaginary parts."""
    owners = np.repeat(np.arange(len(is_complex)), 1 + is_complex)
    units = np.where(np.diff(owners, prepend=-1), 1, 1j)
    return scipy.sparse.csr_array((units, (owners, np.arange(len(owners)))))


def _shown(forms: list[tuple[tuple[int, ...], bool]]) -> str:
    return " and ".join(f"{shape}{' complex' * is_complex}" for shape, is_complex in forms)
