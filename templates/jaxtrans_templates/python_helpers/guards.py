"""The check of an argument in jax.numpy output, where its values may be known only at run time."""

import functools

import jax
import numpy as np

from jaxtrans.emit.python.shared_helpers.guards import _checked, _require_exact


def _checked_exactly(name, x, dtype, shape):
    """The same where `dtype` may be that of integers or bools, which cannot round."""
    if not isinstance(x, jax.core.Tracer):
        if getattr(x, "dtype", None) != dtype:
            _require_exact(name, dtype, x)
    elif not np.can_cast(x.dtype, dtype) and not jax.dtypes.issubdtype(dtype, np.inexact):
        _require_exact(name, dtype, np.zeros((), x.dtype))
        jax.debug.callback(functools.partial(_require_exact, name, dtype), x)
    return _checked(name, x, dtype, shape)
