"""Softplus, written the obvious way. Its gradient is NaN at 100, where it should be 1.

jaxtrans examples/softplus.py --grad --target cpp
jaxtrans examples/softplus.py --grad --arg 100.0 --find-nan
jaxtrans examples/softplus.py --grad --stabilize
"""

import jax.numpy as jnp


def softplus(x):
    return jnp.log(1 + jnp.exp(x))
