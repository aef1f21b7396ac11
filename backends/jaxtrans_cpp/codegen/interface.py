"""The C interface of an emitted program."""

from dataclasses import dataclass
from typing import Literal

from jaxtrans import loops
from jaxtrans.emit.names import Namer
from jaxtrans.ir import Module, Ranks, Type, leaf_paths
from jaxtrans_cpp.codegen.spelling import C_TYPES, fresh, global_name


@dataclass(frozen=True)
class Parameter:
    """An argument or a result. A scalar argument of a type that C has is passed by value, all else by pointer."""

    name: str
    type: Type
    role: Literal["argument", "result"]
    path: str
    """Where it is in Python: `layers[0]['w']`."""

    @property
    def element(self) -> str:
        """Its C type; `void` for 16-bit floats and complex numbers."""
        return C_TYPES.get(self.type.dtype.name, "void")

    @property
    def is_by_value(self) -> bool:
        return self.role == "argument" and not self.type.shape and self.element != "void"

    @property
    def c_type(self) -> str:
        return self.element if self.is_by_value else f"{'const ' if self.role == 'argument' else ''}{self.element}*"


@dataclass(frozen=True)
class Interface:
    """`int function(arguments..., results..., sizes..., [weights], workspace)`, unless it `is_plain`.

    Beside it stand `function_workspace_bytes(sizes...)`, `function_message(status)` and `function_entry`.
    """

    name: str
    """The files' stem."""
    function: str
    arguments: tuple[Parameter, ...]
    results: tuple[Parameter, ...]
    sizes: tuple[str, ...]
    """The identifiers of the symbolic sizes."""
    weights_file: str | None
    is_plain: bool
    """Whether it is just `float function(float x, ...)`."""
    ranks: Ranks | None
    """If set, an `MPI_Comm` follows the workspace."""
    suffix: str = ""
    """Added to the function's own name, if CasADi's interface has taken that."""
    is_column_major: bool = False
    is_for_device: bool = False
    """Whether the code is in a header for GPUs, which the C functions call."""

    @property
    def symbol(self) -> str:
        return self.function + self.suffix

    @property
    def headers(self) -> list[str]:
        """What a caller in a saved project includes."""
        return [f"{self.name}.h", f"{self.name}_weights.h"] if self.weights_file else [f"{self.name}.h"]


def weights_name(module: Module) -> str:
    return f"{module.main.name}.weights"


def describe(module: Module, program: loops.Program, has_weights: bool, namer: Namer) -> Interface:
    """Takes the parameters' names from `namer`."""
    body, signature = module.main.body, module.signature
    sizes = tuple(fresh(namer, size) for size in program.sizes)
    argument_paths = {k: (p.name, *path) for p in signature.parameters for k, path in leaf_paths(p.tree)}
    result_paths = {k: ("result", *path) for k, path in leaf_paths(signature.result)}

    def parameter(
        path: tuple[object, ...], hint: str | None, type_: Type, role: Literal["argument", "result"]
    ) -> Parameter:
        text = f"{path[0]}{''.join(f'[{key!r}]' for key in path[1:])}"
        return Parameter(fresh(namer, hint or "_".join(map(str, path))), type_, role, text)

    arguments = tuple(parameter(argument_paths[k], None, v.type, "argument") for k, v in enumerate(body.params))
    taken = {argument.name for argument in arguments}
    hints = [signature.result_names.get(k, y.name) for k, y in enumerate(body.results)]
    results = tuple(
        parameter(result_paths[k], f"new_{hint}" if hint in taken else hint, y.type, "result")
        for k, (y, hint) in enumerate(zip(body.results, hints))
    )
    main = program.main
    is_scalar = len(results) == 1 and not results[0].type.shape and results[0].element != "void"
    is_free = main.workspace_bytes == 0 and not main.can_fail and not has_weights and not module.ranks
    is_plain = is_scalar and is_free and all(argument.is_by_value for argument in arguments)
    weights_file = weights_name(module) if has_weights else None
    return Interface(
        module.main.name, global_name(module.main.name), arguments, results, sizes, weights_file, is_plain, module.ranks
    )
