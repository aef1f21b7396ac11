"""What a call costs: `jaxtrans.jit` beside its `Program`, and MuJoCo's large trees beside `jax.jit`.

The second needs mujoco-mjx.
"""

import functools

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from contenders import Batch, normal, race
from mujoco import mjx

import jaxtrans

PENDULUM = """<mujoco><default><geom type="capsule" size=".03" contype="0" conaffinity="0"/></default><worldbody>
<body><joint axis="0 1 0"/><geom fromto="0 0 0 .6 0 0"/>
<body pos=".6 0 0"><joint axis="0 1 0"/><geom fromto="0 0 0 .3 0 .1"/></body></body></worldbody></mujoco>"""


def layer(params, x, scale=1.0):
    return jnp.tanh(params["w"] @ x + params["b"]) * scale


def main():
    params, x = {"w": normal(4, 3), "b": normal(4)}, normal(3)
    calls = {
        "a scalar": (jnp.sin, (0.5,), {}),
        "a dict of NumPy arrays": (layer, (params, x), {}),
        "a dict of JAX arrays": (layer, jax.device_put((params, x)), {}),
        "a keyword": (layer, (params, x), {"scale": 2.0}),
    }
    model = mjx.put_model(mujoco.MjModel.from_xml_string(PENDULUM))
    trees = model, jax.jit(mjx.step)(model, mjx.make_data(model))
    calls["mjx.step"] = mjx.step, trees, {}
    for name, (f, args, kwargs) in calls.items():
        program, jitted = jaxtrans.transpile(f, *args, kwargs=kwargs, target="cpp"), jaxtrans.jit(f)
        for _ in range(3):
            jax.tree.map(np.testing.assert_array_equal, program(*args, **kwargs), jitted(*args, **kwargs))
        own, through_jit = race(*(Batch(functools.partial(g, *args, **kwargs)) for g in (program, jitted)))
        print(f"{name}: jaxtrans.jit takes {through_jit / own:.2f} times the Program's {own * 1e6:.3g} µs")

    def simulate(step):
        return jax.block_until_ready(functools.reduce(lambda data, _: step(model, data), range(100), trees[1]).qvel)

    runs = [functools.partial(simulate, step) for step in (jax.jit(mjx.step), program, jitted)]
    np.testing.assert_allclose(runs[1](), runs[0](), rtol=1e-3)
    theirs, ours, through_jit = race(*map(Batch, runs))
    print(f"100 steps of mjx.step(model, data): jax.jit {theirs * 1e3:.3g} ms")
    print(f"the Program is {theirs / ours:.2f} times as fast, and jaxtrans.jit {theirs / through_jit:.2f} times")


if __name__ == "__main__":
    main()
