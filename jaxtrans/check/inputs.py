"""Seeded inputs for a program. Each style of input reaches behaviour that the others miss."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from jaxtrans.errors import ArgumentError
from jaxtrans.ir import DType, Module, Type, sizes
from jaxtrans.runtime.leaves import as_numpy, typed

Shape: TypeAlias = tuple[int, ...]
Floats: TypeAlias = NDArray[np.float64]
Style: TypeAlias = Callable[[np.random.Generator, Shape], Floats]

_MOST_VALUES_SHOWN = 12
_SMALL_INPUT = 64
_SMALL_PROGRAM = 300
_AMPLIFYING_OPS = frozenset(["dot", "conv", "scan", "while", "for"])
# Ties and exact zeros make matrices singular and eigenvalues equal, and then the results are not unique.
_FACTORIZATIONS = frozenset(["cholesky", "lu", "qr", "geqrf", "geqp3", "svd", "eigh", "eig", "schur", "library"])


@dataclass(frozen=True)
class Input:
    """Flat arguments: NumPy arrays and typed keys."""

    origin: str
    arrays: list[Any]
    is_generated: bool = True

    def describe(self, labels: Sequence[str]) -> str:
        """Its origin, and its values if they are few."""
        arrays = list(map(as_numpy, self.arrays))
        if not arrays or sum(array.size for array in arrays) > _MOST_VALUES_SHOWN:
            return self.origin
        texts = (" ".join(np.array2string(array, separator=", ").split()) for array in arrays)
        return f"{self.origin} ({', '.join(f'{label} = {text}' for label, text in zip(labels, texts))})"


def _normal(rng: np.random.Generator, shape: Shape) -> Floats:
    return rng.standard_normal(shape)


def _positive(rng: np.random.Generator, shape: Shape) -> Floats:
    """Inside the domain of log, sqrt and arcsin; a square matrix is positive definite as well."""
    values = rng.uniform(0.1, 0.9, shape)
    if len(shape) < 2 or shape[-1] != shape[-2]:
        return values
    return (values + values.swapaxes(-1, -2)) / (4 * max(shape[-1], 1)) + 0.5 * np.eye(shape[-1])


def _above_one(rng: np.random.Generator, shape: Shape) -> Floats:
    return 1 + 8 * _positive(rng, shape)


def _halves(rng: np.random.Generator, shape: Shape) -> Floats:
    """Zeros, ties and the boundaries of rounding."""
    return np.asarray(rng.integers(-5, 6, shape) / 2)


def _zeros(rng: np.random.Generator, shape: Shape) -> Floats:
    """Where the gradient of a length or a distance is NaN."""
    return np.zeros(shape)


def _wide(rng: np.random.Generator, shape: Shape) -> Floats:
    return np.asarray(rng.choice([-1.0, 1.0], shape) * 10 ** rng.uniform(-4, 2, shape))


def _large(rng: np.random.Generator, shape: Shape) -> Floats:
    """Where exp overflows in float32."""
    return rng.uniform(90, 200, shape)


def _large_either_sign(rng: np.random.Generator, shape: Shape) -> Floats:
    return rng.uniform(-120, 120, shape)


def generate(
    module: Module, examples: Sequence[Any], constraints: Sequence[sizes.Constraint], seed: int
) -> Iterator[Input]:
    """The examples, if there are any, and then generated inputs. `examples` has None where there is only a type."""
    rng = np.random.default_rng(seed)
    types = [value.type for value in module.main.body.params]
    size_choices = _size_choices(types, constraints)
    if not size_choices:
        return
    elements = sum(math.prod(_shape(type_, size_choices[0])) for type_ in types)
    styles = _styles(module, elements)

    def draw(style: Style, chosen: dict[str, int], given: Sequence[Any]) -> list[Any]:
        pairs = zip(types, given)
        return [_array(rng, style, t.dtype, _shape(t, chosen)) if array is None else array for t, array in pairs]

    if not types or any(example is not None for example in examples):
        yield Input("the example arguments", draw(_positive, size_choices[0], examples), is_generated=False)
    if not types:
        return
    rounds = 6 if elements <= 16 else 2 if elements <= 4096 else 1
    numbers, choices = itertools.count(1), itertools.cycle(size_choices)
    for _ in range(rounds):
        for style in styles:
            yield Input(f"generated input {next(numbers)}", draw(style, next(choices), [None] * len(types)))
        if any(example is not None and type_.dtype.is_inexact for example, type_ in zip(examples, types)):
            nearby = [_near(rng, example, type_.dtype) for example, type_ in zip(examples, types)]
            yield Input(f"generated input {next(numbers)}", draw(_positive, size_choices[0], nearby))
    if _halves in styles:
        yield Input(f"generated input {next(numbers)}", draw(_zeros, size_choices[0], [None] * len(types)))


def _styles(module: Module, elements: int) -> list[Style]:
    """Extreme values would only saturate a network or make a simulation chaotic, so large ones are spared them."""
    names = [op.name for op in module.walk()]
    ops = set(names)
    styles: list[Style] = [_normal, _positive, _above_one]
    if not ops & _FACTORIZATIONS:
        styles.append(_halves)
    is_tame = elements <= _SMALL_INPUT or not ops & (_AMPLIFYING_OPS | _FACTORIZATIONS)
    if is_tame and len(names) <= _SMALL_PROGRAM:
        styles += [_large, _wide, _large_either_sign]
    return styles


def _array(rng: np.random.Generator, style: Style, dtype: DType, shape: Shape) -> Any:
    if dtype.kind == "key":
        return typed(rng.integers(0, 2**32, shape + dtype.key_shape, np.uint32), dtype)
    if dtype.kind == "float0":
        return np.zeros(shape, dtype.numpy)
    if dtype.kind == "bool":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.name == "uint32" and shape[-1:] == (2,):  # Most likely a raw PRNG key.
        return rng.integers(0, 2**32, shape, np.uint32)
    values = np.asarray(style(rng, shape))
    if dtype.is_integer:
        limits = dtype.limits
        whole = np.floor(values * (3 if style in (_normal, _positive) else 1))
        return np.asarray(np.clip(whole if limits[0] else np.abs(whole), *limits)).astype(dtype.numpy)
    return np.asarray(values + 1j * style(rng, shape) if dtype.kind == "complex" else values).astype(dtype.numpy)


def _near(rng: np.random.Generator, example: Any, dtype: DType) -> Any:
    """A little off the example, with its signs, zeros and symmetry, and so probably in the function's domain."""
    if example is None or not dtype.is_inexact:
        return example
    factors = rng.uniform(0.97, 1.0, example.shape)
    if example.ndim > 1 and example.shape[-1] == example.shape[-2]:
        factors = np.minimum(factors, factors.swapaxes(-1, -2))
    return np.asarray(example * factors).astype(dtype.numpy)


def _shape(type_: Type, chosen: dict[str, int]) -> Shape:
    return tuple(sizes.concrete(dim, chosen) for dim in type_.shape)


def _size_choices(types: Sequence[Type], constraints: Sequence[sizes.Constraint]) -> list[dict[str, int]]:
    """Up to three sets of values for the symbolic dimensions: all different, all 1, and larger, where allowed."""
    names = [definition.name for definition in sizes.definitions(types)]
    rng = np.random.default_rng(0)
    preferred = [range(3, 3 + len(names)), [1] * len(names), range(17 + len(names), 17, -1)]
    searched = (rng.integers(1, 2 ** rng.integers(2, 12), len(names)).tolist() for _ in range(5000))
    choices: list[dict[str, int]] = []
    for values in itertools.chain(preferred, searched if names else ()):
        chosen = dict(zip(names, values))
        shapes = [_shape(type_, chosen) for type_ in types]
        try:
            sizes.solve(types, shapes, constraints=constraints)
        except ArgumentError:
            continue
        if chosen not in choices and all(extent >= 0 for shape in shapes for extent in shape):
            choices.append(chosen)
        if len(choices) == len(preferred):
            break
    return choices
