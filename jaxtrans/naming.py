"""A program's name, which serves as a Python function and module, a C function, a header and a CMake target."""

import builtins
import functools
import inspect
import keyword
import re
import sys
import unicodedata

_MAX_LENGTH = 48  # Leaves room for suffixes within Fortran's 63 characters.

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


def function_name(function: object) -> str:
    """What the user would call `function`, such as `grad_loss`."""
    prefixes: list[str] = []
    seen = set()
    while id(function) not in seen:
        seen.add(id(function))
        prefixes += _transformation(function)
        if isinstance(function, functools.partial):
            function = function.func
        elif _is_renamed(function):
            break
        else:
            function = getattr(function, "__wrapped__", function)
    name = getattr(function, "__name__", None)
    if name in ("__call__", "apply") and hasattr(function, "__self__"):
        function, name = function.__self__, None
    if not isinstance(name, str):
        name = re.sub(r"(?<=[a-z\d])(?=[A-Z])", "_", type(function).__name__).lower()
    name = "function" if name == "<lambda>" else name.strip("_")
    return "_".join([*prefixes, name]).replace("jacobian_jacobian_", "hessian_")


def leaf_name(root: str, path: tuple[object, ...]) -> str:
    """`layers[0]["w"]` is `w_0`, `state[1]` is `state_1`."""
    words = [key for key in path if isinstance(key, str) and key.isidentifier()]
    # Flax keeps each array in a box of this name.
    words = words[:-1] if len(words) > 1 and words[-1] in ("value", "raw_value") else words
    positions = [str(key) for key in path if type(key) is int]
    return "_".join([*(words[-2:] or [root]), *positions])


def program_name(text: str) -> str:
    """The nearest name to `text` that is valid, and free, everywhere."""
    spelled = "".join(map(_spell, unicodedata.normalize("NFKD", text)))
    name = "_".join(re.findall(r"[A-Za-z\d]+", spelled))[:_MAX_LENGTH].rstrip("_") or "function"
    if name[0].isdigit():
        return f"fn_{name}"
    return f"{name}_fn" if name in _RESERVED or _RESERVED_PATTERN.fullmatch(name) else name


def _transformation(function: object) -> list[str]:
    """The name of the JAX transformation that made `function`, if it is one of those known."""
    if not inspect.isfunction(function) or not function.__globals__.get("__name__", "").startswith("jax."):
        return []
    if function.__code__.co_name == "reraise_with_filtered_traceback":
        return _transformation(inspect.getclosurevars(function).nonlocals.get("fun"))
    name = _TRANSFORMATIONS.get(function.__code__.co_name)
    return [name] if name else []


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
