"""The example of a saved project: a caller that compares the program with values recorded from JAX."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxtrans.backend import Example
from jaxtrans.emit.templates import render
from jaxtrans.ir import Ranks, dtype_of, sizes
from jaxtrans.spmd.job import part_of
from jaxtrans_cpp.codegen import runtime
from jaxtrans_cpp.codegen.interface import Interface, Parameter
from jaxtrans_cpp.codegen.spelling import fresh, new_namer, string, type_name
from jaxtrans_cpp.codegen.statements import wrapped


def example_files(interface: Interface, example: Example) -> dict[str, str | bytes]:
    """`NAME_example.cpp`, the values that it reads, and the runtime headers that it includes."""
    parts = _parts(example, interface.ranks) if interface.ranks else [example]
    known = sizes.solve([p.type for p in interface.arguments], [array.shape for array in parts[0].arguments])
    parts = list(map(_transposed, parts)) if interface.is_column_major else parts
    example, recordings = parts[0], list(map(_recording, parts))
    namer = new_namer()
    for name in (*(parameter.name for parameter in interface.arguments + interface.results), *interface.sizes):
        namer.reserve(name)
    recording = fresh(namer, "recording")
    arguments, results = list(map(_as_real, example.arguments)), list(map(_as_real, example.results))
    lines = [f"const int64_t {name} = {value};" for name, value in zip(interface.sizes, known.values())]
    for p, array in zip(interface.arguments, arguments):
        period = _period(array, example)
        reading = (
            f"read_repeating<{_element(array)}>({array.size}, {period})"
            if period
            else f"read<{_element(array)}>({array.size})"
        )
        lines.append(f"const auto {p.name} = {recording}.{reading};  // {p.type}")
    lines += [
        f"const jt::Array<{_element(array)}> {p.name}({array.size});  // {p.type}"
        for p, array in zip(interface.results, results)
    ]
    lines += ["", *_call(interface, recording), ""]
    for p, result, allowance in zip(interface.results, results, example.allowances):
        positions = _sampled_positions(result, allowance, example)
        given = f'"{p.name}", {p.name}'
        lines.append(
            f"{recording}.compare({given});"
            if positions is None
            else f"{recording}.compare_some({given}, {positions.size});"
        )
    has_narrow_floats = any(dtype_of(array.dtype).is_narrow_float for array in arguments + results)
    headers = ["jaxtrans/half.h"] if has_narrow_floats else []
    source = render(
        "jaxtrans_templates",
        "project/example.cpp.jinja",
        interface=interface,
        includes=[*interface.headers, "jaxtrans/example.h", *headers],
        recording=recording,
        bytes_per_rank=len(recordings[0]),
        lines=[part.rstrip() for line in lines for part in wrapped(line, "  ")],
    )
    name = f"{interface.name}_example"
    return {f"{name}.cpp": source, f"{name}.bin": b"".join(recordings), **runtime.as_saved(headers)}


def _parts(example: Example, ranks: Ranks) -> list[Example]:
    """What each rank passes and gets. All have recordings of one size, so nothing repeats or is left out."""

    def shards(arrays: list[Any], places: Sequence[Any], rank: int) -> list[Any]:
        return [part_of(whole, place, rank) for whole, place in zip(arrays, places)]

    return [
        Example(
            shards(example.arguments, ranks.arguments, rank),
            shards(example.results, ranks.results, rank),
            shards(example.allowances, ranks.results, rank),
        )
        for rank in range(ranks.size)
    ]


def _transposed(example: Example) -> Example:
    arguments, results, allowances = (
        [x.T for x in side] for side in (example.arguments, example.results, example.allowances)
    )
    return Example(arguments, results, allowances, example.period)


def _recording(example: Example) -> bytes:
    recorded = [x[: _period(x, example) or None] for x in map(_as_real, example.arguments)]
    for result, allowance in zip(map(_as_real, example.results), example.allowances):
        parts = result.size // max(allowance.size, 1)
        if (positions := _sampled_positions(result, allowance, example)) is None:
            recorded += [result, np.repeat(allowance.astype(np.float64), parts)]
        else:
            allowed = allowance.ravel()[positions // parts].astype(np.float64)
            recorded += [positions.astype(np.uint64), result[positions], allowed]
    return b"".join(array.tobytes() for array in recorded)


def _period(argument: NDArray[Any], example: Example) -> int:
    """After how many elements a flat argument repeats itself; 0 if it does not."""
    for period in (example.period, 2 * example.period) if example.period else ():  # Complex numbers take two.
        bits = argument.view(f"u{argument.itemsize}")
        if bits.size > period and np.array_equal(bits[period:], bits[:-period]):
            return period
    return 0


def _sampled_positions(result: NDArray[Any], allowance: NDArray[Any], example: Example) -> NDArray[Any] | None:
    """The elements of a flat result that are compared, if those are few."""
    is_compared = np.repeat(np.isfinite(allowance).ravel(), result.size // max(allowance.size, 1))
    return np.flatnonzero(is_compared) if example.period and 2 * is_compared.sum() < result.size else None


def _call(interface: Interface, recording: str) -> list[str]:
    function, arguments = f"::{interface.function}", list(map(_passed, interface.arguments))
    if interface.is_plain:
        return [f"*{interface.results[0].name}.data = ::{interface.symbol}({', '.join(arguments)});"]
    arguments += [*map(_passed, interface.results), *interface.sizes]
    lines = [f"const jt::Array<char> workspace({function}_workspace_bytes({', '.join(interface.sizes)}));"]
    if interface.weights_file:
        path = f"{recording}.beside({string(interface.weights_file)}).data"
        arguments += ["prepared.data", "workspace.data"]
        lines += [
            "void* weights = nullptr;",
            f"int status = {function}_read_weights({path}, &weights);",
            f"const jt::Array<char> prepared({function}_prepared_bytes());",
            f"if (status == 0) status = {function}_prepare(weights, prepared.data);",
            "::free(weights);",
            f"if (status == 0) status = ::{interface.symbol}({', '.join(arguments)});",
        ]
    else:
        lines.append(f"const int status = ::{interface.symbol}({', '.join([*arguments, 'workspace.data'])});")
    return [
        *lines,
        "if (status != 0) {",
        f'  ::printf("failed: %s\\n", {function}_message(status));',
        "  return 1;",
        "}",
    ]


def _passed(parameter: Parameter) -> str:
    return f"{'*' if parameter.is_by_value else ''}{parameter.name}.data"


def _as_real(array: NDArray[Any]) -> NDArray[Any]:
    """The flat elements, a complex one as two. A float0 has none."""
    if dtype_of(array.dtype).kind == "float0":
        return np.zeros(0, np.uint8)
    return array.ravel().view(array.real.dtype)


def _element(array: NDArray[Any]) -> str:
    return type_name(dtype_of(array.dtype))
