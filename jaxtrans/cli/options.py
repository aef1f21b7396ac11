"""The command line."""

import argparse
from collections.abc import Sequence

import jaxtrans

_EPILOG = """\
examples:
  jaxtrans model.py:loss --grad --arg 'f32[3,4]' --arg 'f32[4]' --target numpy
  jaxtrans model.py:loss --arg 'x=f32[batch,4]' --arg w=weights.npz --target cpp -o out
  jaxtrans model.py:f --grad --arg 100.0 --find-error

exit codes:
  0 fine; 1 disagrees with JAX, or there is a finding; 2 bad usage or input; 3 unsupported"""

_DERIVATIVES = {
    "grad": "the gradient",
    "value-and-grad": "the value and the gradient",
    "jacobian": "the Jacobian",
    "hessian": "the Hessian; several of these four give one function for them all",
}


def parse_options(argv: Sequence[str]) -> argparse.Namespace:
    """Exits, with a message, on bad usage and after `--help` or `--version`."""
    parser = _parser()
    options = parser.parse_args(_with_specs_attached(argv))
    if options.function is None and not options.list_targets:
        parser.error("name a function, as in `jaxtrans model.py:f`")
    if options.wrt and not options.derivatives:
        parser.error("--wrt needs --grad, --value-and-grad, --jacobian or --hessian")
    if options.sparse and options.derivatives not in (["jacobian"], ["hessian"]):
        parser.error("--sparse needs --jacobian or --hessian, alone")
    mode = next((flag for flag in ("show", "verify", "find_error", "find_nan") if getattr(options, flag)), None)
    if mode and (options.output or options.bench):
        parser.error(f"--{mode.replace('_', '-')} cannot be combined with {'-o' if options.output else '--bench'}")
    if options.find_error is not None and (options.stabilize or options.widen):
        parser.error("--find-error looks at the function as it is, and tries --stabilize and --widen by itself")
    if options.shrink and options.bench:
        parser.error("--shrink cannot be combined with --bench")
    if options.verify and options.no_check:
        parser.error("--verify cannot be combined with --no-check")
    return options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="jaxtrans",
        usage="%(prog)s FUNCTION [--target TARGET] [--arg SPEC]... [-o FILE_OR_DIR] [options]",
        description="Turn a JAX function into jax.numpy, NumPy or C++ source, and check it against JAX.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "function",
        nargs="?",
        metavar="FUNCTION",
        help="model.py:f, package.module:f, model.py (its only public function), or f (found in this folder)",
    )
    add("--list-targets", action="store_true", help="print the installed targets")
    add("--version", action="version", version=f"jaxtrans {jaxtrans.__version__}")

    add = parser.add_argument_group("what to transpile").add_argument
    add(
        "--arg",
        action="append",
        default=[],
        metavar="SPEC",
        help="one argument, optionally after name=: a type (f32[3,4], i32[], f32[batch,4], key), a literal "
        "(1.5, [1, 2]), or a .npy or .npz file",
    )
    add("--x64", action="store_true", help="trace with 64-bit types")
    add("--devices", type=_positive, metavar="N", help="trace with N CPU devices, for pmap and shard_map")

    group = parser.add_argument_group("transformations")
    add = group.add_argument
    for flag, meaning in _DERIVATIVES.items():
        add(f"--{flag}", dest="derivatives", action="append_const", const=flag.replace("-", "_"), help=meaning)
    add("--wrt", action="append", default=[], metavar="ARG", help="differentiate by this name or position (default: 0)")
    add("--sparse", action="store_true", help="with --jacobian or --hessian: only the entries that can be nonzero")
    add("--vmap", metavar="SIZE", help="then add a leading axis to every argument; SIZE is a number or a name")
    add("--donate", action="append", default=[], metavar="ARG", help="let a result take this argument's memory")
    add("--stabilize", action="store_true", help="mend masked NaNs, removable singularities and unstable formulas")
    add("--widen", action="store_true", help="compute in float64 what the example arguments need it for")
    add("--flat", action="store_true", help="do not recover the functions and the Python loops of the source")
    add("--mpi", action="store_true", help="emit the code of one MPI rank")

    add = parser.add_argument_group("output").add_argument
    add("--target", help="python (the default), numpy, cpp, or a plugin's")
    add("-o", "--output", metavar="FILE_OR_DIR", help="a file if it has the target's suffix, else a folder")
    add("--name", help="the name of the emitted function")
    add("--force", action="store_true", help="replace files that were edited, or are not this function's")
    add("--option", action="append", default=[], metavar="KEY=VALUE", help="set one of the target's options")
    add("--no-check", action="store_true", help="do not compare the result with JAX")
    add("--no-example", action="store_true", help="save a folder without its test against a call recorded from JAX")
    add("--bench", action="store_true", help="time the result beside jax.jit")

    add = parser.add_argument_group("instead of emitting").add_mutually_exclusive_group().add_argument
    add(
        "--show",
        choices=["jaxpr", "ir", "loops", "passes", "schedule"],
        help="print a stage; passes: loops after each pass",
    )
    add("--verify", metavar="EDITED", help="compare an edited file with the function")
    add(
        "--find-error",
        nargs="?",
        type=float,
        const=1e-3,
        metavar="RTOL",
        help="find where a result is lost that is further than RTOL (default: 1e-3) from the true value",
    )
    add("--find-nan", action="store_true", help="find the first operation whose NaN or inf reaches a result")
    add(
        "--shrink",
        nargs="?",
        const="nonfinite",
        choices=["nonfinite", "jit", "raises", "target"],
        help="cut the function down to a small script that still gives NaN or inf (the default), differs under jit, "
        "raises an error, or differs on --target",
    )
    return parser


def _with_specs_attached(argv: Sequence[str]) -> list[str]:
    """argparse would take a value such as -1e-3 or -inf for an option."""
    words: list[str] = []
    for word in argv:
        if words[-1:] == ["--arg"] and word.startswith("-") and not word.startswith("--") and word != "-o":
            words[-1] += f"={word}"
        else:
            words.append(word)
    return words


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)
