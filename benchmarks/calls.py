"""What a call costs: a `Program` and `jaxtrans.jit` beside `jax.jit`. It needs mujoco-mjx."""

import functools

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from contenders import Batch, normal, on_jax, on_target, race
from mujoco import mjx

import jaxtrans

PENDULUM = """<mujoco><default><geom type="capsule" size=".03" contype="0" conaffinity="0"/></default><worldbody>
<body><joint axis="0 1 0"/><geom fromto="0 0 0 .6 0 0"/>
<body pos=".6 0 0"><joint axis="0 1 0"/><geom fromto="0 0 0 .3 0 .1"/></body></body></worldbody></mujoco>"""


def layer(params, x):
    return jnp.tanh(params["w"] @ x + params["b"])


def main():
    model = mjx.put_model(mujoco.MjModel.from_xml_string(PENDULUM))
    calls = {
        "a scalar": (jnp.sin, (np.float32(0.5),)),
        "a dict of arrays": (layer, ({"w": normal(4, 3), "b": normal(4)}, normal(3))),
        "mjx.step": (mjx.step, (model, jax.jit(mjx.step)(model, mjx.make_data(model)))),
    }
    for name, (f, args) in calls.items():
        sides = [on_jax(jax.jit(f), args), on_jax(jaxtrans.jit(f), args), on_target("cpp")(f, args)]
        for side in sides[1:]:
            jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-5), side(), sides[0]())
        theirs, through_jit, own = race(*map(Batch, sides))
        print(f"| {name} | {theirs * 1e6:.3g} µs | {theirs / through_jit:.3g}x | {theirs / own:.3g}x |")


if __name__ == "__main__":
    main()
