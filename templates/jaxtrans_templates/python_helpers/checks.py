"""Functions that are copied into jax.numpy output when it uses them."""

import jax
import numpy as np
from jax import lax


def _require_x64():
    if not jax.config.jax_enable_x64:
        raise RuntimeError("this function has 64-bit types; call it inside `with jax.enable_x64():`")


def _check(failed, messages, index=0):
    """Raises messages[index] at run time if `failed` is true, under jit and vmap too."""

    def report(failed, index):
        if np.any(failed):
            raise RuntimeError(messages[int(np.max(index))])

    lax.cond(failed, lambda: jax.debug.callback(report, failed, index), lambda: None)
