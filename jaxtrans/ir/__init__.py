"""The typed intermediate representation that passes rewrite and backends read. It does not import JAX."""

from jaxtrans.ir import attrs, dims, sizes
from jaxtrans.ir.builder import Builder, rewrite
from jaxtrans.ir.dims import Dim
from jaxtrans.ir.nodes import (
    Checkpoint,
    Constant,
    CustomJvp,
    CustomVjp,
    Derived,
    Function,
    Global,
    Module,
    NoDerivative,
    Op,
    Pattern,
    Preparation,
    Region,
    Span,
    Value,
    Weight,
)
from jaxtrans.ir.ops import MPI_OPS, OPS, REDUCTIONS, data_inputs
from jaxtrans.ir.printer import show
from jaxtrans.ir.ranks import Ranks
from jaxtrans.ir.shapes import Factor, factors, taken_shape
from jaxtrans.ir.signature import Parameter, Signature, Tree, leaf_paths, map_tree
from jaxtrans.ir.types import DType, Shape, Type, broadcast_shapes, dtype_of
from jaxtrans.ir.verifier import verify

__all__ = [
    "MPI_OPS",
    "OPS",
    "REDUCTIONS",
    "Builder",
    "Checkpoint",
    "Constant",
    "CustomJvp",
    "CustomVjp",
    "DType",
    "Derived",
    "Dim",
    "Factor",
    "Function",
    "Global",
    "Module",
    "NoDerivative",
    "Op",
    "Parameter",
    "Pattern",
    "Preparation",
    "Ranks",
    "Region",
    "Shape",
    "Signature",
    "Span",
    "Tree",
    "Type",
    "Value",
    "Weight",
    "attrs",
    "broadcast_shapes",
    "data_inputs",
    "dims",
    "dtype_of",
    "factors",
    "leaf_paths",
    "map_tree",
    "rewrite",
    "show",
    "sizes",
    "taken_shape",
    "verify",
]
