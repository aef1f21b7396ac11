"""Results that JAX leaves open pass, and those that it does not leave open still fail."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.agreement import normal

from jaxtrans import transpile

ONES = np.ones((5, 5), np.float32)
OPEN = {
    "eigh": lambda a: jnp.linalg.eigh(a + a.T),
    "eigh_scaled": lambda a: 2 * jnp.linalg.eigh(a + a.T)[1][:, :2].sum(1),
    "eigh_complex": lambda a: jnp.linalg.eigh(a + 1j * (a - a.T)),
    "svd": lambda a: jnp.linalg.svd(a[:3]),
    "svd_batched": lambda a: jnp.linalg.svd(jnp.stack([a, a * a])[:, :, :4])[0] + 1,
    "qr": lambda a: jnp.linalg.qr(a),
    "eig": lambda a: jnp.linalg.eig(a),
    "schur": lambda a: jax.scipy.linalg.schur(a),
    "in_a_loop": lambda a: jax.lax.scan(lambda b, _: (b, jnp.linalg.eigh(b)[1]), a + a.T, length=2)[1],
}
ON_CPP = ["eigh", "eigh_scaled", "svd"]


@pytest.mark.parametrize(("name", "target"), [*((name, "numpy") for name in OPEN), *((name, "cpp") for name in ON_CPP)])
def test_any_valid_factorization_agrees(name, target):
    program = transpile(OPEN[name], ONES, target=target)
    for report in program.check(ONES), program.check(normal(5, 5)):
        assert report, report


@pytest.mark.parametrize(
    ("edit", "is_valid"),
    [
        ("v * np.float32([1, -1, 1, -1, -1])", True),
        ("v[:, [1, 0, 3, 2, 4]]", True),
        ("v[:, [4, 1, 2, 3, 0]]", False),
        ("v[:, [0, 0, 2, 3, 4]]", False),
        ("v * np.float32([1.01, 1, 1, 1, 1])", False),
    ],
)
def test_an_edit_is_judged_by_what_eigenvectors_must_satisfy(tmp_path, edit, is_valid):
    program = transpile(lambda a: tuple(jnp.linalg.eigh(a + a.T)), ONES, target="numpy", name="f")
    path = program.save(tmp_path)
    path.write_text(f"{program.source}\n\ndef f(a, f=f):\n    w, v = f(a)\n    return w, {edit}\n")
    assert bool(program.verify(path, ONES)) == is_valid


def test_a_targets_own_wrong_factorization_differs(monkeypatch):
    eigh = np.linalg.eigh
    monkeypatch.setattr(np.linalg, "eigh", lambda a, *rest, **more: (eigh(a)[0], eigh(a)[1][..., ::-1]))
    assert transpile(OPEN["eigh_scaled"], ONES, target="numpy").check(ONES).status == "differs"
