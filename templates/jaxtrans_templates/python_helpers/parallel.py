"""Functions that are copied into jax.numpy output that runs on several devices."""

import math

import jax
import numpy as np
from jax import lax
from jax.experimental import io_callback


def _mesh(sizes, *arrays):
    """A mesh with these axes: the current one, or the one that an array is on, or else of the first devices."""
    for mesh in (jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)):
        if list(mesh.shape.items()) == list(sizes.items()):
            return mesh
    count, devices = math.prod(sizes.values()), jax.devices()
    if len(devices) < count:
        raise RuntimeError(
            f"this function runs on {count} devices, but JAX has {len(devices)}; "
            f"on a CPU, set JAX_NUM_CPU_DEVICES={count} before JAX starts"
        )
    return jax.sharding.Mesh(np.reshape(devices[:count], tuple(sizes.values())), tuple(sizes))


def _sharded(x, sizes, spec):
    """Lays `x` out over a mesh with these axes."""
    mesh = _mesh(sizes, x)
    place = jax.reshard if mesh.are_all_axes_explicit else lax.with_sharding_constraint
    return jax.jit(lambda x: place(x, jax.NamedSharding(mesh, spec)))(x)


def _varying(x, axes):
    """Tells JAX that `x` may differ between the devices along `axes`."""
    missing = tuple(axis for axis in axes if axis not in jax.typeof(x).manual_axis_type.varying)
    return lax.pcast(x, missing, to="varying") if missing else x


def _at_run_time(function, result, *arrays):
    """Calls `function` on NumPy arrays each time that the program runs, in order, under jit too."""
    return io_callback(lambda *arrays: function(*map(np.asarray, arrays)), result, *arrays, ordered=True)
