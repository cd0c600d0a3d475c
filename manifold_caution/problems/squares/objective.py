"""The linearization of one sum of squares, whose Jacobian may be large and sparse."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse
import scipy.sparse.linalg
import torch
from torch import Tensor

from ..objective import MOST_DIFFERENCED
from ..point import Point, on_host, wide
from ..variables import Variables
from .basis import Basis, Unknowns
from .cost import SquaresCost
from .products import AutogradProducts, DifferenceProducts, Steps
from .sparsity import Compression, find_pattern, without_rows

Array = np.ndarray

FEW_UNKNOWNS = 100
"""Up to this many, the search for sparsity would take more products than it saves."""
WIDEST_STORED = 1000
"""A row with more entries than this would add a million to the normal equations."""
ERROR_MARGIN = 10
"""The worst differenced columns are taken to err by this many times the typical one."""
DENSE_SHARE = 1 / 3
"""A Jacobian with more than this share of its entries is faster, and hardly larger, if dense."""
MOST_DENSE = 2**25
"""The most entries that a dense Jacobian may have if there is another way: a quarter of a GB."""


def _is_finite(matrix: Any, egrad: Tensor) -> bool:
    entries = matrix if isinstance(matrix, np.ndarray) else matrix.data
    return bool(egrad.isfinite().all() and np.isfinite(np.vdot(entries, entries)))


@dataclass
class Linearization:
    """The residuals and their Jacobian at a point, with a column for each unknown of `basis`.

    Attributes:
        weights: The loss's weight for each residual.
        egrad: The cost's Euclidean gradient.
        matrix: The Jacobian, dense or sparse, but for the `omitted` rows.
        omitted: Whether each row is too wide to be stored, so that only `products` have it.
    """

    basis: Basis
    cost: float
    residuals: Array
    weights: Array
    egrad: Tensor
    matrix: Any
    omitted: Array
    products: Any
    error: float
    """The share by which a column of the Jacobian may be wrong."""

    @cached_property
    def is_finite(self) -> bool:
        return _is_finite(self.matrix, self.egrad)

    def ambient_jacobian(self) -> Any:
        """Return the Jacobian with a column for each entry of x, as an operator if need be."""
        duals, products = self.basis.duals, self.products
        if not self.omitted.any():
            return self.matrix @ duals.T
        return scipy.sparse.linalg.LinearOperator(
            (len(self.residuals), duals.shape[0]),
            lambda v: products.product(np.ravel(v) @ duals),
            lambda u: duals @ products.adjoint(np.ravel(u).astype(float)),
            dtype=np.float64,
        )


class SumOfSquares(SquaresCost):
    def __init__(
        self,
        fun: Callable,
        variables: Variables,
        args: Any,
        jac: Any,
        losses: tuple[Any, Any, Any],
        sparsity: Any,
    ) -> None:
        super().__init__(fun, variables, args, jac, losses)
        self._linearized: Linearization | None = None
        self.unknowns = Unknowns(variables, self.start, self.is_differenced)
        self.steps = Steps()
        self._has_products = self.is_derived
        self._groups: Any = None
        """The groups on which each residual depends, if that was searched for and is sparse."""
        self._omitted = np.zeros(self.form.length, bool)
        self._compression: Compression | None = None
        self._is_declared = sparsity is not None and not self.jac
        if self._is_declared:
            pattern = self.unknowns.pattern(
                self.form.real_matrix(sparsity, "jac_sparsity", pattern=True)
            )
            too_wide = np.diff(pattern.indptr) > WIDEST_STORED
            if self.is_derived and too_wide.sum() <= FEW_UNKNOWNS:
                self._omitted, pattern = too_wide, without_rows(pattern, too_wide)
            self._compression = Compression(self.unknowns.count, pattern)
        elif self.unknowns.count <= FEW_UNKNOWNS:
            self._compression = Compression(self.unknowns.count)

    def _weights(self, residuals: Tensor) -> Array:
        return on_host(self.loss.weights(wide(residuals)))

    def has_second_derivatives(self, x: Tensor) -> bool:
        return self._has_products or not self.is_derived

    def sparsity(self) -> Any:
        pattern = self._compression and self._compression.pattern
        if pattern is None:
            return None
        is_whole = scipy.sparse.csr_array(self._omitted[:, None] * 1.0)
        by_entries = self.unknowns.by_entries(pattern)
        by_entries = by_entries + is_whole @ scipy.sparse.csr_array(
            np.ones((1, by_entries.shape[1]))
        )
        return self.form.complex_pattern(by_entries)

    def final_gradient(self, x: Tensor, egrad: Tensor | None) -> Tensor:
        found = self.linearize(x).egrad if self.unknowns.count else torch.zeros_like(x)
        return found if egrad is None else egrad

    def linearize(self, x: Tensor) -> Linearization:
        """Linearize at a point where the residuals are finite."""
        if self._linearized is not None and torch.equal(x, self._linearized.basis.point.x):
            return self._linearized
        self.njev += 1
        basis, residuals = Basis(self.unknowns, Point(self.variables, x.clone())), self.residuals(x)
        r, weights = on_host(residuals), self._weights(residuals)
        products: Any = None
        if self.jac is not None:
            with torch.enable_grad():
                output = self.jac(self.variables.to_user(x), *self.args)
            given = self.form.real_matrix(output, "jac's result")
            matrix, egrad = given @ basis.vectors, basis.tensor((weights * r) @ given)
            matrix = matrix if isinstance(matrix, np.ndarray) else matrix.tocsr().sorted_indices()
        elif self.is_derived:
            products = self._derive(basis, weights * r)
            egrad = products.egrad
            if self._has_products and egrad.isfinite().all():
                self._has_products = self.has_hessian = products.is_differentiable_twice(self.eps)
            products = products if self._has_products else self._difference(basis, r)
            matrix = self._assemble(products)
        # Autograd gives NaN for 0·∞, where the residuals may well be smooth.
        if not self.jac and (
            not self.is_derived or (self._mends and not _is_finite(matrix, egrad))
        ):
            products = self._difference(basis, r)
            matrix = self._assemble(products)
            egrad = basis.tensor(basis.duals @ ((weights * r) @ matrix))
        error = max(self.eps, ERROR_MARGIN * getattr(products, "relative_error", 0.0))
        found = Linearization(
            basis, self.value(x), r, weights, egrad, matrix, self._omitted, products, error
        )
        self._linearized = found
        return found

    def _derive(self, basis: Basis, weighted: Array) -> AutogradProducts:
        leaves = [leaf.requires_grad_() for leaf in self.variables.leaves(basis.point.x)]
        with torch.enable_grad():
            output = self._call(self.variables.nest(leaves))
            residuals = self.form.flatten(output)
        if self.njev == 1:
            self._differentiate(output, leaves, create_graph=False)  # for its errors
        return AutogradProducts(basis, leaves, residuals, basis.tensor(weighted))

    def noise(self, here: Linearization) -> Array:
        """Return the noise in each residual."""
        products = here.products
        return (
            products
            if isinstance(products, DifferenceProducts)
            else self._difference(here.basis, here.residuals)
        ).noise

    def _difference(self, basis: Basis, centre: Array) -> DifferenceProducts:
        def values(y: Tensor) -> Array:
            self.check()
            return on_host(self.form.flatten(self._call(self.variables.to_user(y))))

        return DifferenceProducts(basis, values, centre, self.steps, self.eps)

    def _assemble(self, products: AutogradProducts | DifferenceProducts) -> Any:
        """Return the Jacobian, with its pattern widened if a branch of `fun` has changed it."""
        if self._compression is None:
            self._search(products)
        assert self._compression is not None
        matrix = products.matrix(self._compression)
        if self._groups is None or not (products.missed(matrix, self.eps) & ~self._omitted).any():
            return matrix
        self._search(products)
        matrix = products.matrix(self._compression)
        if self._groups is not None and isinstance(products, AutogradProducts):
            # A backward pass that removes NaN hides its pattern, but not its products.
            self._omitted = self._omitted | products.missed(matrix, self.eps)
        return matrix

    def _search(self, products: AutogradProducts | DifferenceProducts) -> None:
        unknowns, rows = self.unknowns, self.form.length
        found, too_wide = find_pattern(
            products.dependence_test(self._compression is None), rows, unknowns.groups
        )
        if isinstance(products, DifferenceProducts) and too_wide.any():
            if unknowns.count > MOST_DIFFERENCED:
                raise ValueError(
                    f"Some residuals depend on many of the {unknowns.count} unknowns, so each "
                    f"Jacobian would take {2 * unknowns.count} evaluations of fun. Pass jac or "
                    "jac_sparsity, or a tensor start and a function that torch can differentiate."
                )
            # Differences cannot leave a row out, so it is kept whole.
            rest = scipy.sparse.csr_array(too_wide[:, None]) @ scipy.sparse.csr_array(
                np.ones((1, unknowns.groups), bool)
            )
            is_dense = too_wide.sum() > FEW_UNKNOWNS
            found, too_wide = found if is_dense else found + rest, np.zeros(rows, bool)
        else:
            # A few wide rows are left to conjugate gradients, which take a step for each.
            is_dense = too_wide.sum() > FEW_UNKNOWNS and rows * unknowns.count <= MOST_DENSE
        size = rows * unknowns.groups
        if is_dense or (found.nnz > DENSE_SHARE * size and not too_wide.any()):
            self._groups, self._omitted = None, np.zeros(rows, bool)
            self._compression = Compression(unknowns.count)
            return
        self._groups = found if self._groups is None else self._groups + found
        self._omitted = self._omitted | too_wide
        self._compression = Compression(unknowns.count, self._groups[:, unknowns.group_of])

    def mismatch(self, x: Tensor) -> str | None:
        """Test the user's `jac` or `jac_sparsity` against the residuals. Describe any mismatch."""
        if not (self.jac or self._is_declared):
            return None
        here = self.linearize(x)
        products = here.products or self._difference(here.basis, here.residuals)
        if not len(
            rows := np.unique(
                self.form.owners[products.missed(here.matrix, self.eps) & ~here.omitted]
            )
        ):
            return None
        where = f"for {len(rows)} of the residuals, first at index {rows[0]}"
        if self.jac:
            return (
                f"jac does not match fun {where}. Its entry (i, j) must be the derivative of "
                "residual i by entry j of x, both flattened. Leave it out to have it found."
            )
        return (
            f"jac_sparsity leaves out entries {where}. It must be nonzero wherever the Jacobian "
            "can be, at any point. Leave it out to have it found."
        )
