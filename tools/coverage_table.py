"""Writes docs/coverage.md from the rule tables. Run it as `python tools/coverage_table.py`."""

from collections import defaultdict
from pathlib import Path

from jaxtrans.frontend.rules.primitives import REFUSED
from jaxtrans.ir import OPS, Op, Type, Value, attrs, dtype_of
from jaxtrans.ir.ops import LOOP_LAYER_OPS
from jaxtrans.legalize.decompositions import DECOMPOSITIONS
from jaxtrans.legalize.expansions import EXPANSIONS
from jaxtrans.loops.rules import RULES as LOOP_RULES
from jaxtrans_cpp.codegen.expressions import can_print
from jaxtrans_numpy.printer import NumpyPrinter
from jaxtrans_python.printer import JaxPrinter
from jaxtrans_torch.printer import TorchPrinter

PAGE = Path(__file__).parent.parent / "docs" / "coverage.md"

INTRODUCTION = """# Coverage

`python tools/coverage_table.py` writes this page from the rule tables.

## Ops

A target prints an op itself (**direct**), or gets it in terms of simpler ops (**decomposed**). A direct rule may leave
some dtypes or sizes to the decomposition. A dash marks an op that never reaches the target, or that it refuses.
`jaxtrans/ir/ops.py` says what each op means.
"""
REFUSALS = """
## Primitives that are refused

Every other primitive of JAX has a rule or is traced down to ones that do; a test checks this against the installed
JAX. `jaxtrans.register_decomposition` can define one of these, too.

| Primitives | Each one |
| --- | --- |"""


def direct_rules():
    def cpp_prints(name):
        """The loop layer takes every elementwise op, and C++ has a spelling for some."""
        dtypes = map(dtype_of, ("float32", "uint32", "complex64"))
        scalars = [tuple(Value(Type((), dtype)) for _ in range(OPS[name].arity)) for dtype in dtypes]
        return any(can_print(Op(name, inputs, inputs[:1], None)) for inputs in scalars)

    cpp = {name for name in LOOP_RULES if name in OPS and (not OPS[name].elementwise or cpp_prints(name))}
    return {"python": JaxPrinter.rules, "numpy": NumpyPrinter.rules, "cpp": cpp, "torch": TorchPrinter.rules}


def quoted(names):
    return " ".join(f"`{name}`" for name in sorted(names))


def page():
    targets, groups = direct_rules(), defaultdict(list)
    for name, kind in OPS.items():
        otherwise = "decomposed" if name in DECOMPOSITIONS or name in EXPANSIONS else "-"
        if kind.attrs is not attrs.Refusal and name not in ("guard", "repeat", *LOOP_LAYER_OPS):
            groups[tuple("direct" if name in rules else otherwise for rules in targets.values())].append(name)
    lines = [INTRODUCTION, f"| Ops | {' | '.join(targets)} |", "| --- " * (len(targets) + 1) + "|"]
    lines += [f"| {quoted(names)} | {' | '.join(ways)} |" for ways, names in sorted(groups.items(), reverse=True)]
    lines += [REFUSALS, *(f"| {quoted(names.split())} | {reason} |" for reason, names in REFUSED.items())]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
