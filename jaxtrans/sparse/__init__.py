"""Sparse Jacobians and Hessians, for solvers. docs/sparse.md is the guide."""

from jaxtrans.sparse.derivatives import hessian, jacobian

__all__ = ["hessian", "jacobian"]
