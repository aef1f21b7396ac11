"""A jaxtrans target that emits a JavaScript module, and runs it with Node.js."""

import base64
import functools
import json
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrans import loops
from jaxtrans.backend import Backend, Output, from_flat
from jaxtrans.errors import BuildError, MissingToolError, ProgramError
from jaxtrans.ir import OPS, Module, Op
from jaxtrans_js.expressions import ARRAYS, can_print
from jaxtrans_js.printer import function_name, module_source


class JsBackend(Backend):
    """Covers bools, integers, float32 and float64. It refuses 16-bit floats, complex numbers and printing."""

    interface_version = 2
    suffix = ".mjs"
    language = "javascript"

    def supports(self, op: Op[Any]) -> bool:
        if op.name == "print" or any(value.dtype.name not in ARRAYS for value in (*op.inputs, *op.outputs)):
            return False
        return loops.supports(op) and (not OPS[op.name].elementwise or can_print(op))

    def emit(self, module: Module) -> Output:
        return Output(module_source(loops.lower(module)))

    def load(self, module: Module, path: Path) -> Callable[..., Any]:
        if (node := shutil.which("node")) is None:
            raise MissingToolError("Node.js was not found. Install it (Debian, Ubuntu: apt install nodejs).")
        return from_flat(module, functools.partial(_run, node, module, path.read_text(encoding="utf-8")))


def _run(node: str, module: Module, source: str, arrays: list[Any], sizes: list[int], shapes: list[Any]) -> list[Any]:
    """One call, in a process of its own."""
    arguments = [
        {"type": ARRAYS[x.dtype.name], "isScalar": x.ndim == 0, "data": base64.b64encode(x.tobytes()).decode()}
        for x in arrays
    ]
    request = {"source": source, "name": function_name(module.main.name), "arguments": arguments, "sizes": sizes}
    command = [node, str(Path(__file__).with_name("runner.mjs"))]
    process = subprocess.run(command, input=json.dumps(request), capture_output=True, encoding="utf-8")
    if process.returncode:
        raise BuildError(f"Node.js could not run the program:\n{process.stderr[-2000:]}")
    # An edited program may have printed something first.
    reply = json.loads(process.stdout.rpartition("\n")[2])
    if "failure" in reply:
        raise ProgramError(reply["failure"])
    return [
        np.frombuffer(bytearray(base64.b64decode(data)), value.dtype.numpy).reshape(shape)
        for data, value, shape in zip(reply["results"], module.main.body.results, shapes, strict=True)
    ]
