"""Words an exception from the user's code as a short message with the user's line."""

import sysconfig
import traceback
from pathlib import Path

import jax

_LIBRARY_FOLDERS = (
    Path(__file__).parents[1],
    Path(jax.__file__).parent,
    Path(sysconfig.get_path("stdlib")),
    Path(sysconfig.get_path("purelib")),
)
_STATIC = "or make the argument static (static_argnums)"
_TOO_FEW_DEVICES = ("cannot select an axis to squeeze out", "shard_map applied to the function '_fun'")
_CLOSED_OVER_STATE = (
    "an NNX object that is not an argument changes its state, as Dropout and BatchNorm do in training mode. For "
    "inference, call model.eval() first. For training, pass the model in and return it: "
    "lambda model, x: (model(x), model)"
)
_ADVICE: tuple[tuple[type[Exception], str], ...] = (
    (
        jax.errors.TracerBoolConversionError,
        "a Python `if`, `while`, `and` or `or` tests a traced value, which is not known until the program runs. "
        f"Use jnp.where, jax.lax.cond or jax.lax.while_loop, {_STATIC}",
    ),
    (
        jax.errors.TracerIntegerConversionError,
        "a traced value is used as a Python integer. "
        f"Use jax.lax.fori_loop for a loop and a JAX array for a table, {_STATIC}",
    ),
    (
        jax.errors.TracerArrayConversionError,
        "a traced value is passed to NumPy, or indexes a NumPy array. Use jax.numpy there",
    ),
    (
        jax.errors.NonConcreteBooleanIndexError,
        "indexing with a traced mask gives a shape that depends on the data. Use jnp.where(mask, x, 0)",
    ),
    (
        jax.errors.ConcretizationTypeError,
        "a traced value is used where Python needs a number, as in float(), the math module or a shape. "
        f"Use jax.numpy there, {_STATIC}",
    ),
)


def explain(error: BaseException) -> str:
    """The cause, with advice for the usual mistakes, and then the line of the user's code that raised it."""
    advice = next((text for kind, text in _ADVICE if isinstance(error, kind)), None)
    first_paragraph = str(error).strip().split("\n\n")[0]
    message = advice or f"{type(error).__name__}: {first_paragraph[:1000]}"
    if type(error).__name__ == "TraceContextError":
        message = _CLOSED_OVER_STATE
    if any(symptom in first_paragraph for symptom in _TOO_FEW_DEVICES):
        message += (
            f"\n  If this is a pmap over more devices than JAX's {jax.device_count()}, "
            "ask for more with --devices N, or with JAX_NUM_CPU_DEVICES=N in the environment."
        )
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_users(frame.filename)]
    if not frames:
        return message
    frame = frames[-1]
    return f"{message}\n  {frame.filename}:{frame.lineno}" + (f": {frame.line}" if frame.line else "")


def _is_users(file: str) -> bool:
    return not file.startswith("<frozen") and not any(Path(file).is_relative_to(top) for top in _LIBRARY_FOLDERS)
