"""The special orthogonal group."""

import torch
from torch import Tensor

from .base import KernelForm, takes_no_size
from .linalg import length, widened
from .matrix_functions import polar, rotation_logarithm
from .orthonormal import Orthonormal


class Rotations(Orthonormal):
    """SO(n): real orthogonal matrices with determinant 1.

    The metric is the ambient one, so a turn by θ in one plane has the length √2·θ. A rigid motion
    is a point of `(Rotations(), Euclidean())`. The retractions are Stiefel's.
    """

    is_described_by_repr = True
    allows_complex = False
    defect_name = "max |XᵀX − I|, or 2 for a reflection"

    @takes_no_size
    def __init__(self) -> None:
        super().__init__()

    @widened
    def projx(self, x: Tensor) -> Tensor:
        return polar(x, proper=True)

    @widened
    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        return x @ rotation_logarithm(x.mT @ y)

    @widened
    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        return self._per_point(length(rotation_logarithm(x.mT @ y), 2), keepdim)

    def kernel_form(self, retraction: str | None = None) -> KernelForm | None:
        # A tangent step has a positive determinant, which the QR retraction keeps.
        plain = type(self) is Rotations and retraction in (None, "qr")
        return KernelForm("stiefel") if plain else None

    def defect(self, x: Tensor) -> Tensor:
        reflects = torch.linalg.slogdet(x).sign[..., None, None] < 0
        return torch.maximum(super().defect(x), 2.0 * reflects)

    def _check_shape(self, shape: tuple[int, ...], name: str) -> tuple[bool, str | None]:
        return self._check_square(shape, name)
