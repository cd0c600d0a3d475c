"""Matrices with orthonormal columns or rows."""

from .base import KernelForm, options_repr, parse_radius, takes_no_size
from .orthonormal import Orthonormal


class Stiefel(Orthonormal):
    """Tall matrices with orthonormal columns, or wide ones with orthonormal rows, times `radius`.

    Real or complex, with the ambient metric. The retractions are "qr" (the default), "polar",
    "cayley" and "exp".

    Args:
        radius: The norm of each column, so that XᴴX = radius²·I. With None, each matrix keeps the
            Frobenius norm that it has. An integer must be named, or it would look like a size.
    """

    is_described_by_repr = True

    @takes_no_size
    def __init__(self, radius: float | None = 1.0) -> None:
        super().__init__()
        self.radius = parse_radius(radius)

    def extra_repr(self) -> str:
        return options_repr(self.radius)

    def kernel_form(self, retraction: str | None = None) -> KernelForm | None:
        plain = type(self) is Stiefel and self.radius == 1 and retraction in (None, "qr")
        return KernelForm("stiefel") if plain else None
