"""`stabilize` gives the derivatives of a function of a matrix where its eigenvalues or singular values are repeated."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy.spatial.transform import Rotation
from support.slopes import differences, second_differences

import jaxtrans

PROBE = np.float32([[1, 0.3, 0], [0.1, -0.5, 0.2], [0.6, 0.4, 0.7]])
REST = np.eye(3, dtype=np.float32)
TURN = np.float32(Rotation.from_rotvec([0.3, -0.5, 0.8]).as_matrix())
STATES = [REST, TURN, np.diag(np.float32([1.2, 0.9, 0.9])), TURN @ np.diag(np.float32([1.2, 0.9, 0.9])) @ TURN.T]


def stabilized(f, *args, target="numpy"):
    return jaxtrans.transpile(f, *args, target=target, stabilize=True)


def assert_near(got, want, share=1e-4):
    np.testing.assert_allclose(got, want, atol=share * max(abs(want).max(), 0.1))


def of_matrix(f, symmetric):
    values, vectors = jnp.linalg.eigh(symmetric)
    return (vectors * f(values)) @ vectors.T


def ogden(F):
    squares = jnp.linalg.eigvalsh(F.T @ F)
    return jnp.sum(squares**0.65 / 1.3 - jnp.log(squares) / 2)


def hencky(F):
    strain = of_matrix(jnp.log, F.T @ F) / 2
    return jnp.sum(strain**2) + jnp.trace(strain) ** 2


def corotated(F):
    left, _, right = jnp.linalg.svd(F)
    return jnp.sum((F - left @ right) ** 2)


def rotation_from_columns(F):
    """It takes the stretches from F, and not from the eigenvalues."""
    vectors = jnp.linalg.eigh(F.T @ F)[1]
    columns = F @ vectors
    return jnp.sum((columns / jnp.linalg.norm(columns, axis=0)) @ vectors.T * PROBE)


def repeated_roots(F):
    def step(C, _):
        return of_matrix(jnp.sqrt, C), None

    return jnp.sum(lax.scan(step, F.T @ F, length=2)[0] * PROBE)


def by_singular_values(F):
    return jnp.sum((jnp.linalg.svd(F, compute_uv=False) - 1) ** 2)


ENERGIES = [ogden, hencky, corotated, rotation_from_columns, repeated_roots, by_singular_values]


@pytest.mark.parametrize("energy", ENERGIES)
def test_stress_and_tangent(energy):
    stress, tangent = stabilized(jax.grad(energy), REST), stabilized(jax.hessian(energy), REST)
    for F in [*STATES, REST + PROBE / 10]:
        assert_near(stress(F), differences(energy, F))
        assert_near(tangent(F), second_differences(energy, F))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["python", "cpp"])
def test_a_batch_of_elements_on_other_targets(target):
    batch = np.stack([*STATES, REST + PROBE / 10])
    program = stabilized(jax.vmap(jax.hessian(hencky)), batch, target=target)
    got = program(batch)
    assert got.dtype == np.float32
    assert_near(got, np.stack([second_differences(hencky, F) for F in batch]))


@pytest.mark.slow
def test_the_check_accepts_the_limit():
    report = stabilized(jax.hessian(hencky), REST).check()
    assert (report.status, "repaired" in str(report)) == ("agrees", True)


@pytest.mark.parametrize("seed", range(int(os.environ.get("JAXTRANS_EXAMPLES", 3))))
def test_random_functions_at_every_gap(seed):
    rng = np.random.default_rng(seed)
    f = [jnp.log, jnp.exp, lax.rsqrt, jnp.tanh, jnp.sin][seed % 5]
    weights, turn = np.float32(rng.normal(size=(3, 3))), Rotation.random(rng=rng).as_matrix()

    def loss(A):
        return jnp.sum(of_matrix(f, A) * weights) ** 2

    gradient, hessian = stabilized(jax.grad(loss), REST), stabilized(jax.hessian(loss), REST)
    for gap in (0, 1e-7, 1e-6, 1e-5, 1e-4, 1e-2):
        A = np.float32(turn * (rng.uniform(0.5, 2) + np.array([0, gap, rng.choice([2 * gap, 1])])) @ turn.T)
        assert_near(gradient(A), differences(loss, A))
        assert_near(hessian(A), second_differences(loss, A))


@pytest.mark.parametrize("unit", [1e-4, 1, 1e3])
def test_displacements_in_any_unit(unit):
    got = stabilized(jax.hessian(lambda u: hencky(REST + u / unit) * unit**2), REST)(0 * REST)
    assert_near(got, second_differences(hencky, REST))


@pytest.mark.parametrize("derivative", [jax.grad, jax.hessian])
def test_a_tiny_strain_in_a_function_of_scale_one(derivative):
    program = stabilized(derivative(lambda C: of_matrix(jnp.exp, C)[0, 1]), REST)
    by_series = jax.jit(derivative(lambda C: jax.scipy.linalg.expm((C + C.T) / 2)[0, 1]))
    for strain in np.diag(np.float32([1, 1, -2])), PROBE + PROBE.T:
        for size in np.float32(10) ** -np.arange(2, 20, dtype=np.float32):
            assert_near(program(size * strain), by_series(size * strain))


def test_a_function_in_the_units_of_a_tiny_matrix():
    def gaussian(C):
        return of_matrix(lambda values: jnp.exp(-((values / 1e-18) ** 2)), C)[0, 1] * 1e-18

    tiny = np.diag(np.float32([1e-18, 1e-18, -2e-18]))
    assert stabilized(jax.grad(gaussian), tiny)(tiny)[0, 1] == pytest.approx(-np.exp(-1), 1e-4)


def test_the_limit_stays_on_its_side_of_a_yield_point():
    def stress(F):
        left, stretches, _ = jnp.linalg.svd(F)
        shear = jnp.log(stretches) - jnp.log(stretches).mean()
        return (left * shear * jnp.minimum(1, 1e-5 / jnp.sqrt(shear @ shear + 1e-30))) @ left.T

    assert stabilized(jax.jacfwd(stress), REST)(REST)[0, 0, 0, 0] == pytest.approx(2 / 3, 1e-4)


def test_decisions_are_taken_in_float32():
    def scheduled(F, time):
        return hencky(F) * jnp.floor(time / 0.1) * (time * 0.7 * 10 >= 7)

    args = np.diag(np.float32([1, 2, 3])), np.float32(1)
    assert_near(stabilized(jax.grad(scheduled), *args)(*args), 10 * jax.grad(hencky)(args[0]))


def test_values_that_stay_equal_however_the_arguments_move():
    def equibiaxial(stretch):
        return hencky(jnp.diag(jnp.array([stretch, stretch, stretch**-2])))

    for x in np.float32([1, 1.3]):
        assert_near(stabilized(jax.hessian(equibiaxial), x)(x), second_differences(equibiaxial, x))


def whitened(samples):
    """There are too few samples, so three eigenvalues are equal whatever they are."""
    return jnp.sum(jnp.sin(samples @ of_matrix(lax.rsqrt, samples.T @ samples + 0.1 * jnp.eye(5))))


def evolved(x):
    energies, states = jnp.linalg.eigh(jnp.array([[1 + x[0], x[1] + 1j * x[2]], [x[1] - 1j * x[2], 1 - x[0]]]))
    return jnp.sum((states * jnp.exp(-1j * energies)) @ states.conj().T * PROBE[1:, :2]).real


@pytest.mark.parametrize(
    ("f", "x"), [(whitened, np.float32([[1, 2, 0, 0, 0], [0, 1, 0, 0, 0]])), (evolved, 0 * REST[0])]
)
def test_other_matrices(f, x):
    assert_near(stabilized(jax.grad(f), x)(x), differences(f, x))


def test_a_float64_program_keeps_most_of_its_digits():
    with jax.enable_x64(True):
        tangent = stabilized(jax.hessian(ogden), np.eye(3))(np.eye(3))
    exact = 0.65 * (np.einsum("ik,jl->ijkl", REST, REST) + np.einsum("il,jk->ijkl", REST, REST)).astype(float)
    np.testing.assert_allclose(tangent, exact, atol=1e-10)


def test_a_single_vector_has_no_slope_and_keeps_a_steep_one():
    gradient = jax.grad(lambda A: (jnp.linalg.eigh(A)[1][:, 0] @ PROBE[2]) ** 2)
    program, close = stabilized(gradient, REST), np.diag(np.float32([1, 1 + 2**-22, 2]))
    assert not np.isfinite(program(REST)).any()
    np.testing.assert_allclose(program(close), gradient(close), rtol=1e-5)


def test_a_label_is_not_moved():
    def loss(F, kind):
        return jnp.sum(of_matrix(jnp.log, F.T @ F * kind) * PROBE) * jnp.where(kind == 1, 1, 5)

    assert_near(stabilized(jax.grad(loss), REST, 1.0)(REST, 1.0), differences(lambda F: loss(F, 1.0), REST))


def test_a_print_happens_once(capsys):
    def loss(F):
        jax.debug.print("corner {}", F[0, 0])
        return hencky(F)

    stabilized(jax.grad(loss), REST)(REST)
    assert capsys.readouterr().out == "corner 1.0\n"


def test_a_symbolic_batch():
    shape = jax.export.symbolic_shape("n, 3, 3")
    program = stabilized(jax.vmap(jax.grad(corotated)), jax.ShapeDtypeStruct(shape, np.float32))
    assert_near(program(np.stack(STATES)), np.stack([differences(corotated, F) for F in STATES]))


def test_around_jit():
    tangent = jax.hessian(jaxtrans.jit(ogden, stabilize=True))
    assert_near(tangent(REST), second_differences(ogden, REST))


def test_a_slope_of_the_values_alone_is_left_as_it_is():
    assert stabilized(jax.grad(ogden), REST).rewrites == ()
