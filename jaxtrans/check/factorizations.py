"""Judges factorizations by what they must satisfy, since JAX leaves signs, orders and the bases of subspaces open."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrans.errors import TranspileError
from jaxtrans.ir import Function, Module, Op, Parameter, Region, Signature, Type, Value
from jaxtrans.precision.bounded import BoundedEvaluator

# How far from exact a factorization of n rows may be, in units of n rounding errors of its largest element.
_SLACK = 30

Factorize: TypeAlias = Callable[[Module], Callable[..., Any]]
"""Builds a module of one op, as the target under test does."""


def _gram(q: Any) -> Any:
    """Zero if the columns are orthonormal."""
    return q.mT.conj() @ q - jnp.eye(q.shape[-1], dtype=q.dtype)


def _eigh(attrs: Any, x: Any, own: Sequence[Any], v: Any, w: Any) -> tuple[list[Any], list[Any]]:
    half = jnp.tril(x, -1) if attrs.lower else jnp.triu(x, 1)
    whole = half + half.mT.conj() + jnp.triu(jnp.tril(x)).real
    return [whole @ v - v * w[..., None, :], w - own[1]], [_gram(v)]


def _svd(attrs: Any, x: Any, own: Sequence[Any], s: Any, *vectors: Any) -> tuple[list[Any], list[Any]]:
    if not vectors:
        return [s - own[0]], []
    (u, vt), k = vectors, s.shape[-1]
    return [(u[..., :k] * s[..., None, :]) @ vt[..., :k, :] - x, s - own[0]], [_gram(u), _gram(vt.mT)]


def _qr(attrs: Any, x: Any, own: Sequence[Any], q: Any, r: Any, *order: Any) -> tuple[list[Any], list[Any]]:
    if not order:
        return [q @ r - x, jnp.tril(r, -1)], [_gram(q)]
    sizes = abs(jnp.diagonal(r, axis1=-2, axis2=-1))
    misorder = [jnp.maximum(jnp.diff(sizes), 0), jnp.tril(r, -1)]
    product = q @ r - jnp.take_along_axis(x, order[0][..., None, :], axis=-1)
    return [product, *misorder], [_gram(q), jnp.sort(order[0]) - jnp.arange(x.shape[-1])]


def _schur(attrs: Any, x: Any, own: Sequence[Any], t: Any, *z: Any) -> tuple[list[Any], list[Any]]:
    below = jnp.tril(t, -1 if jnp.iscomplexobj(t) else -2)
    if not z:
        return [below, jnp.linalg.svdvals(t) - jnp.linalg.svdvals(x), _unmatched(*map(jnp.linalg.eigvals, (t, x)))], []
    return [z[0] @ t @ z[0].mT.conj() - x, below], [_gram(z[0])]


def _eig(attrs: Any, x: Any, own: Sequence[Any], w: Any, *vectors: Any) -> tuple[list[Any], list[Any]]:
    sides = [(x.mT.conj(), w.conj())] * attrs.compute_left_eigenvectors + [(x, w)] * attrs.compute_right_eigenvectors
    residuals = [matrix @ v - v * values[..., None, :] for (matrix, values), v in zip(sides, vectors)]
    # Each vector could be right, and yet one be given twice.
    least = [[jnp.linalg.svdvals(v)[..., -1:] for v in pair] for pair in zip(vectors, own[1:])]
    lengths = [jnp.linalg.norm(v, axis=-2) - 1 for v in vectors]
    return [*residuals, _unmatched(w, own[0])], [*lengths, *(jnp.maximum(old / 100 - new, 0) for new, old in least)]


def _unmatched(first: Any, second: Any) -> Any:
    """Zero if both hold the same numbers, in any order."""
    distances = abs(first[..., :, None] - second[..., None, :])
    return distances.min(-1) + distances.min(-2) + abs(first.mean(-1) - second.mean(-1))[..., None]


_CONDITIONS: dict[str, Callable[..., tuple[list[Any], list[Any]]]] = {
    "eigh": _eigh,
    "svd": _svd,
    "qr": _qr,
    "schur": _schur,
    "eig": _eig,
}
"""(attrs, operand, JAX's factors, *factors) -> what must vanish beside the operand, and what must vanish beside 1."""


def is_in(module: Module) -> bool:
    """Whether the module has a factorization that is not unique."""
    return any(op.name in _CONDITIONS for op in module.walk())


def has_vectors(module: Module) -> bool:
    """Whether the module computes eigenvectors or singular vectors."""
    return any(op.name in ("eigh", "svd", "eig") for op in module.walk())


def rebased(module: Module, factorize: Factorize | None) -> Callable[[Sequence[Any], Any, Sequence[Any]], list[Any]]:
    """A function (arguments, loop limit, results to be judged) -> the results that JAX gives with the target's factors.

    Factors that the program returns are read from its results, and others come from `factorize`. Wherever they fail
    their conditions, JAX's own stay.
    """
    built = factorize and functools.cache(functools.partial(_built, factorize))
    return jax.jit(lambda arrays, limit, got: _Rebased(module, arrays, limit, got, built).results())


def _built(factorize: Factorize, op: Op[Any], *types: Type) -> Callable[..., Any] | None:
    """The op alone on the target. If the target cannot build that, the check goes on with JAX's factors."""
    try:
        return factorize(_alone(op, *types))
    except TranspileError:
        return None


def _alone(op: Op[Any], operand_type: Type, *types: Type) -> Module:
    operand, outputs = Value(operand_type), tuple(map(Value, types))
    body = Region((operand,), (Op(op.name, (operand,), outputs, op.attrs),), outputs)
    return Module(Function("factorize", body), Signature((Parameter("x", 0),), tuple(range(len(outputs)))))


class _Rebased(BoundedEvaluator):
    def __init__(
        self, module: Module, arrays: Sequence[Any], limit: Any, got: Sequence[Any], built: Callable[..., Any] | None
    ) -> None:
        super().__init__(module, arrays, limit, None)
        self._returned, self._built = dict(zip(module.main.body.results, got)), built

    def op(self, op: Op[Any], inputs: Sequence[Any], outer: Mapping[Value, Any]) -> list[Any]:
        own = best = super().op(op, inputs, outer)
        if op.name not in _CONDITIONS or 0 in inputs[0].shape:
            return own
        x, candidates = jnp.asarray(inputs[0]), []
        types = [Type(self.resolve(value.shape), value.dtype) for value in (*op.inputs, *op.outputs)]
        if self._built and (function := self._built(op, *types)):
            shapes = [jax.ShapeDtypeStruct(y.shape, y.dtype) for y in own]
            candidates.append(jax.pure_callback(lambda x: list(function(np.asarray(x))), shapes, x))
        if any(value in self._returned for value in op.outputs):
            rest = candidates[0] if candidates else own
            candidates.append([self._returned.get(value, y) for value, y in zip(op.outputs, rest)])
        for factors in candidates:
            holds = _holds(op, x, own, factors)
            best = [jnp.where(holds, new, old) for new, old in zip(factors, best)]
        return best


def _holds(op: Op[Any], x: Any, own: Sequence[Any], factors: Sequence[Any]) -> Any:
    batch, allowed = x.shape[:-2], _SLACK * max(x.shape[-2:]) * float(jnp.finfo(x.dtype).eps)

    def largest(array: Any) -> Any:
        return abs(array).reshape(*batch, -1).max(-1, initial=0) if array.size else jnp.zeros(batch)

    residuals, deviations = _CONDITIONS[op.name](op.attrs, x, own, *factors)
    errors = [largest(r) <= allowed * largest(x) for r in residuals] + [largest(d) <= allowed for d in deviations]
    return jnp.stack(errors).all()
