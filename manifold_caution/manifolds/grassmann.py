"""Subspaces, each held as an orthonormal basis."""

from torch import Tensor

from .base import KernelForm, takes_no_size
from .linalg import is_wide, length, on_columns, orthonormalize, seeded_normal, tall, widened
from .matrix_functions import angle_over_sine, hermitian_function, polar
from .orthonormal import Orthonormal


class Grassmann(Orthonormal):
    """Subspaces, each held as an orthonormal basis: a tall matrix's columns or a wide one's rows.

    Real or complex. The cost must not depend on the choice of basis. The retractions are
    Stiefel's.
    """

    is_described_by_repr = True
    basis_matters = False
    invariance = "It depends on the basis, and not only on the subspace. Use Stiefel()."

    @takes_no_size
    def __init__(self) -> None:
        super().__init__()

    @on_columns
    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        """Return the tangent vector that `expmap` takes from `x` to a basis of `y`'s subspace."""
        # In the basis of y that is nearest to x, xᴴy is the cosine of the matrix of angles.
        y = y @ polar(y.mH @ x)
        cosine = x.mH @ y
        return (y - x @ cosine) @ hermitian_function(cosine, angle_over_sine)

    @widened
    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        """Return the norm of the principal angles between two subspaces."""
        return self._per_point(length(self.logmap(x, y), 2), keepdim)

    def equivalent(self, x: Tensor) -> Tensor | None:
        rank = min(x.shape[-2:])
        if rank == 1 and not x.is_complex():
            return None  # the sign alone is free, and no step can change it
        turned = tall(x) @ orthonormalize(seeded_normal(x.new_empty(rank, rank), seed=0))
        return turned.mT if is_wide(x) else turned

    def kernel_form(self, retraction: str | None = None) -> KernelForm | None:
        plain = type(self) is Grassmann and retraction in (None, "qr")
        return KernelForm("grassmann") if plain else None
