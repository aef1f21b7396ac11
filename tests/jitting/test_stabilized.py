"""`stabilize=True` holds for every derivative that is taken outside."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.agreement import TARGETS, assert_close

import jaxtrans

X = np.float32([-1, 4, 200])


def loss(x):
    """Its gradient is NaN twice over: a masked root at -1, and an overflow at 200."""
    return jnp.sum(jnp.where(x > 0, jnp.sqrt(x), -x) + jnp.log(1 + jnp.exp(x)))


def sound_loss(x):
    return jnp.sum(jnp.where(x > 0, jnp.sqrt(jnp.where(x > 0, x, 1)), -x) + jax.nn.softplus(x))


DERIVATIVES = {
    "value_and_grad": jax.value_and_grad,
    "grad of a composition": lambda f: jax.jit(jax.grad(lambda x: jnp.log(f(x / 1)))),
    "jacfwd": jax.jacfwd,
    "linearize": lambda f: lambda x: jax.linearize(f, x)[1](x),
    "hessian": jax.hessian,
    "grad of grad": lambda f: jax.grad(lambda x: jax.grad(f)(x).sum()),
    "grad of vmap": lambda f: jax.grad(lambda x: jax.vmap(f)(jnp.stack([x, x])).sum()),
    "grad of scan": lambda f: jax.grad(lambda x: jax.lax.scan(lambda c, _: (c + f(x), None), 0.0, length=2)[0]),
}


@pytest.mark.parametrize("name", DERIVATIVES)
def test_a_derivative_outside_is_mended(name):
    derivative = DERIVATIVES[name]
    assert not np.isfinite(jax.tree.leaves(derivative(loss)(X))[-1]).all()
    stabilized = jaxtrans.jit(loss, "numpy", stabilize=True)
    # The derivative is then taken of a cached trace, whose equations know nothing of it.
    stabilized(X)
    assert_close(derivative(stabilized)(X), derivative(sound_loss)(X), 1e-4)


@pytest.mark.parametrize("target", TARGETS)
def test_on_each_target(target):
    assert_close(jax.grad(jaxtrans.jit(loss, target, stabilize=True))(X), jax.grad(sound_loss)(X))


def test_it_holds_inside_a_function_that_is_not_stabilized():
    gradient, want = jax.grad(jaxtrans.jit(loss, "numpy", stabilize=True)), jax.grad(sound_loss)(X)
    assert_close(jaxtrans.jit(gradient, "numpy")(X), want)
    assert_close(jaxtrans.transpile(gradient, X, target="numpy")(X), want)


def test_as_jax_mends_a_derivative_of_what_needed_no_mending():
    def masked(x):
        return jnp.where(x > 0, jnp.sqrt(x), -x)

    assert jax.grad(jaxtrans.transpile(masked, 1.0, target="cpp", stabilize=True).as_jax())(-1.0) == -1


def huber(residual):
    """As it is often written. The root is NaN where it is not chosen."""
    return jnp.sum(jnp.where(residual**2 > 1, 2 * jnp.sqrt(residual**2 - 1) + 1, residual**2))


@pytest.mark.slow
def test_inside_numpyros_nuts():
    from numpyro.infer import MCMC, NUTS

    def samples(potential):
        mcmc = MCMC(NUTS(potential_fn=potential), num_warmup=200, num_samples=500, progress_bar=False)
        mcmc.run(jax.random.key(0), init_params=jnp.float32([3.1]))
        return mcmc.get_samples()

    def potential(x):
        return jnp.sum(jnp.where(x > 5, jnp.sqrt(x - 5) ** 3, 0) + (x - 3) ** 2 * 2)

    assert np.ptp(samples(potential)) == 0, "every step is rejected"
    mended = samples(jaxtrans.jit(potential, stabilize=True))
    assert abs(mended.mean() - 3) < 0.15 and abs(mended.std() - 0.5) < 0.1


@pytest.mark.slow
def test_inside_an_optimistix_solver():
    import optimistix

    def minimum(objective):
        solver = optimistix.BFGS(rtol=1e-5, atol=1e-5)
        return optimistix.minimise(objective, solver, jnp.zeros(2), jnp.float32([0.5, -0.25]), throw=False).value

    def objective(x, centre):
        return huber(x - centre)

    assert not np.allclose(minimum(objective), [0.5, -0.25], atol=1e-3)
    assert_close(minimum(jaxtrans.jit(objective, stabilize=True)), np.float32([0.5, -0.25]), 1e-3)
