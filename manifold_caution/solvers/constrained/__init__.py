"""Constraints on top of the manifold: sequential quadratic programming, or a Lagrangian."""

from .solve import solve_constrained

__all__ = ["solve_constrained"]
