"""Linear algebra that is copied into jax.numpy output when it uses it."""

import jax.numpy as jnp


def _geqrf(a):
    """R, with the Householder vectors under its diagonal, and their scales."""
    transposed, taus = jnp.linalg.qr(a, mode="raw")
    return transposed.mT, taus
