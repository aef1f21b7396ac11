"""A program's name, which serves as a Python function and module, a C function, a header and a CMake target."""

import builtins
import contextlib
import functools
import inspect
import keyword
import re
import sys
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType
from typing import Any

import jax

_MAX_LENGTH = 48  # Leaves room for suffixes within Fortran's 63 characters.
_LONGEST_LEAF_NAME = 40

# JAX's transformations copy the name of what they wrap, but not that of their own code.
_TRANSFORMATIONS = {
    "grad_f": "grad",
    "grad_f_aux": "grad",
    "value_and_grad_f": "value_and_grad",
    "jacfun": "jacobian",
    "vmap_f": "vmap",
}

_EMITTED = "np jnp lax jax jaxlib jaxtrans numpy scipy ml_dtypes mpi4py mpi4jax MPI pybind11 py std main example"
_CMAKE = "all clean depend edit_cache install package rebuild_cache test"
_CPP_KEYWORDS = """
    alignas alignof and_eq asm auto bitand bitor case catch char char8_t char16_t char32_t co_await co_return co_yield
    compl concept const const_cast consteval constexpr constinit decltype default delete do double dynamic_cast enum
    explicit export extern false friend goto inline long mutable namespace new noexcept not_eq nullptr operator or_eq
    private protected public register reinterpret_cast requires restrict short signed sizeof static static_assert
    static_cast struct switch template this thread_local throw true typedef typeid typename typeof union unsigned using
    virtual void volatile wchar_t xor xor_eq
"""
_C_MATH = """
    acos acosh asin asinh atan atan2 atanh cabs cacos canonicalize carg casin catan cbrt ccos ceil cexp cimag clog conj
    copysign cos cosh cpow cproj creal csin csqrt ctan dadd ddiv dmul drem dsub erf erfc exp exp10 exp2 expm1 fabs fadd
    fdim fdiv finite floor fma fmax fmin fmod fmul frexp fsqrt fsub gamma hypot ilogb isinf isnan j0 j1 jn ldexp lgamma
    llogb llrint llround log log10 log1p log2 logb lrint lround modf nan nearbyint nextafter nextdown nexttoward nextup
    pow remainder remquo rint round roundeven scalb scalbln scalbn significand sin sincos sinh sqrt tan tanh tgamma
    trunc y0 y1 yn
"""
_C_LIBRARY = """
    abort accept access acct alarm alloca atexit atof atoi atol basename bcmp bcopy bind brk bsearch bzero calloc chdir
    chmod clock clone close connect crypt ctime daemon difftime div drand48 dup ecvt encrypt errno error fclose fcvt
    feof ferror fflush ffs fgetc fgets fopen fork fpclassify fprintf fputc fputs fread free fseek ftell fwrite gcvt getc
    getchar getenv getline gets getw index initstate isalnum isalpha isdigit isfinite isgreater isless islower isnormal
    isspace isupper kill labs ldiv link linux listen llabs longjmp malloc memchr memcmp memcpy memmove memset mktime
    mmap nice offsetof pause perror pipe poll printf putc putchar puts putw qsort rand read realloc recv remove rename
    revoke rewind rindex scanf send setjmp setstate shutdown signbit signgam sleep snprintf sprintf srand stderr stdin
    stdout strcat strchr strcmp strcpy strlen strtod strtol swab sync syscall system timezone tm tolower toupper
    truncate uint ulong unix unlink ushort valloc wait write I EOF FILE INFINITY NAN NULL
"""
_C_HEADERS = """
    cblas cpuid ctype endian features fenv inttypes limits malloc memory mpi omp pthread sched stdarg stdbool stddef
    stdint stdio stdlib strings syslog unistd wchar wctype Python
"""
_RESERVED = frozenset(
    [
        *keyword.kwlist,
        *dir(builtins),
        *sys.stdlib_module_names,
        *" ".join([_EMITTED, _CMAKE, _CPP_KEYWORDS, _C_LIBRARY, _C_HEADERS]).split(),
        *(name + suffix for name in _C_MATH.split() for suffix in ("", "f", "l", "f32", "f64")),
    ]
)
_RESERVED_PATTERN = re.compile(
    r"(u?int\d+|size|ssize|ptrdiff|float|double|time|clock|div|mode|key|id|off)_t|M_[A-Z\d_]+"
)


@dataclass(frozen=True)
class Origin:
    """What tells apart two functions that have one name."""

    function: str
    """Such as `jacfwd(argnums=1) of model.dyn`. It outlasts edits, and is the same in every checkout."""
    variant: str
    """What an edit may change: where a lambda stands, and the static values that the function was given."""


def _layers(function: object) -> Iterator[object]:
    """A function, and each one that it wraps in turn."""
    seen = set()
    while id(function) not in seen:
        seen.add(id(function))
        yield function
        is_partial = isinstance(function, functools.partial)
        function = getattr(function, "func" if is_partial else "__wrapped__", function)


def function_name(function: object) -> str:
    """What the user would call `function`, such as `grad_loss`."""
    prefixes: list[str] = []
    for layer in _layers(function):
        if transformation := _transformation(layer):
            prefixes.append(_TRANSFORMATIONS[transformation.__code__.co_name])
        if _is_renamed(layer):
            break
    name = getattr(layer, "__name__", None)
    if name in ("__call__", "apply") and hasattr(layer, "__self__"):
        layer, name = layer.__self__, None
    if not isinstance(name, str):
        name = re.sub(r"(?<=[a-z\d])(?=[A-Z])", "_", type(layer).__name__).lower()
    name = "function" if name == "<lambda>" else name.strip("_")
    return "_".join([*prefixes, name]).replace("jacobian_jacobian_", "hessian_")


def transformations(function: object) -> list[str]:
    """Those that made `function`, such as `grad`, from the outermost on."""
    return [_TRANSFORMATIONS[found.__code__.co_name] for found in map(_transformation, _layers(function)) if found]


def origin_of(function: object, statics: Iterable[object] = ()) -> Origin:
    """`statics` are the values of the static arguments."""
    steps, given = [], list(statics)
    for layer in _layers(function):
        if transformation := _transformation(layer):
            settings = _settings(transformation)
            steps.append(f"{_TRANSFORMATIONS[transformation.__code__.co_name]}({', '.join(settings)})")
        if isinstance(layer, functools.partial):
            given += [*layer.args, *layer.keywords.values()]
    owner = getattr(layer, "__self__", layer)
    name = layer.__qualname__ if inspect.isfunction(layer) else type(owner).__qualname__
    name += f".{layer.__name__}" if inspect.ismethod(layer) and layer.__name__ != "__call__" else ""
    if inspect.isfunction(layer):
        name = ".".join(filter(None, [Path(layer.__globals__.get("__file__") or "").stem, name]))
        if layer.__name__ == "<lambda>":
            given.append(min(((line, at) for line, _, at, _ in layer.__code__.co_positions() if at), default=None))
        given += closure_of(layer).values()
    return Origin(" of ".join([*steps, name]), repr([value for value in given if _is_literal(value)]))


def leaf_name(root: str, path: tuple[object, ...]) -> str:
    """`layers[0]["w"]` is `w_0`, `state[1]` is `state_1`, and `p["h.0.attn/w"]` is `h_0_attn_w`."""
    keys = [part for key in path for part in (key if isinstance(key, tuple) else [key])]
    texts = ["_".join(re.findall(r"\w+", key)) for key in keys if isinstance(key, str)]
    words = [text for text in texts if text and not text.isdigit()]
    # Flax keeps each array in a box of this name.
    words = words[:-1] if len(words) > 1 and words[-1] in ("value", "raw_value") else words
    positions = [str(key) for key in keys if type(key) is int or (isinstance(key, str) and key.isdigit())]
    parts = "_".join([*(words[-2:] or [root]), *positions]).split("_")
    # Of a long key, the end and the numbers say most.
    while len("_".join(parts)) > _LONGEST_LEAF_NAME and len(early := [p for p in parts if not p.isdigit()]) > 1:
        parts.remove(early[0])
        parts = parts if parts[0].isidentifier() else [*parts[1:], parts[0]]
    return "_".join(parts)


def program_name(text: str) -> str:
    """The nearest name to `text` that is valid, and free, everywhere."""
    spelled = "".join(map(_spell, unicodedata.normalize("NFKD", text)))
    name = "_".join(re.findall(r"[A-Za-z\d]+", spelled))[:_MAX_LENGTH].rstrip("_") or "function"
    if name[0].isdigit():
        return f"fn_{name}"
    return f"{name}_fn" if name in _RESERVED or _RESERVED_PATTERN.fullmatch(name) else name


def _transformation(function: object) -> FunctionType | None:
    """JAX's own code in `function`, if one of the known transformations made it."""
    if not inspect.isfunction(function) or not function.__globals__.get("__name__", "").startswith("jax."):
        return None
    if function.__code__.co_name == "reraise_with_filtered_traceback":
        return _transformation(closure_of(function).get("fun"))
    return function if function.__code__.co_name in _TRANSFORMATIONS else None


def _variables(transformation: FunctionType) -> dict[str, Any]:
    """`grad` keeps its own in the `value_and_grad` that it calls."""
    known = closure_of(transformation)
    inner = _transformation(known.get("value_and_grad_f"))
    return _variables(inner) if inner else known


def _settings(transformation: FunctionType) -> list[str]:
    known = _variables(transformation)
    names = ("argnums", "in_axes", "out_axes")
    return [f"{name}={known[name]!r}" for name in names if _is_literal(known.get(name, ...))]


def outermost_transformation(function: object) -> tuple[str, dict[str, Any]]:
    """Such as `grad`, with the arguments that it was given; empty if only `jax.jit` or nothing wraps `function`."""
    while isinstance(function, jax.stages.Wrapped):
        function = getattr(function, "__wrapped__", None)
    found = _transformation(function)
    return (_TRANSFORMATIONS[found.__code__.co_name], _variables(found)) if found else ("", {})


def closure_of(function: FunctionType) -> dict[str, Any]:
    """The variables of enclosing functions that `function` uses."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            found[name] = cell.cell_contents
    return found


def _is_literal(value: object) -> bool:
    return all(map(_is_literal, value)) if type(value) is tuple else type(value) in (str, int, float, bool, type(None))


def _is_renamed(function: object) -> bool:
    """Whether the user gave a wrapper a name of its own."""
    inner = getattr(getattr(function, "__wrapped__", None), "__name__", None)
    name = getattr(function, "__name__", inner)
    return inner is not None and isinstance(name, str) and name != inner


def _spell(character: str) -> str:
    if character.isascii():
        return character
    if not character.isalnum():
        return "" if unicodedata.combining(character) else "_"
    words = unicodedata.name(character, "").lower().split()
    if words[:1] == ["greek"]:
        return f"_{words[-1]}_"
    return character.casefold() if character.casefold().isascii() else f"u{ord(character):04x}"
