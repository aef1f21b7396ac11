"""What `jaxtrans.jit` keeps: translations on disk, and libraries for as long as XLA may call them."""

import gc
import subprocess
import sys
import weakref
from pathlib import Path

import cloudpickle
import equinox as eqx
import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
import pytest
from jax.interpreters import mlir
from support.agreement import assert_close, normal

import jaxtrans
from jaxtrans.frontend.fingerprints import fingerprint
from jaxtrans.jitting import translations

X = normal(130)


@pytest.fixture
def translated(monkeypatch, tmp_path):
    """The names of the parts that were translated, with an empty cache."""
    names, transpile = [], translations._transpile
    monkeypatch.setenv("JAXTRANS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(translations, "_transpile", lambda *args: names.append(args[1]) or transpile(*args))
    return names


def layer(scale=2.0, seed=0, axis=0):
    weights = normal(130, 130, seed=seed) / 11
    return lambda x: jax.nn.relu(scale * jnp.sum(x * weights, axis))


def run(function, **keywords):
    assert_close(jaxtrans.jit(function, **{"target": "numpy", **keywords})(X), function(X), 1e-4)


def test_an_equal_function_is_not_translated_again(translated):
    run(layer())
    run(layer())
    assert len(translated) == 1


@pytest.mark.parametrize("change", [{"scale": 3.0}, {"seed": 1}, {"axis": 1}])
def test_another_constant_weight_or_parameter_misses(translated, change):
    run(layer())
    run(layer(**change))
    assert len(translated) == 2


def test_another_request_setting_or_version_misses(translated, monkeypatch):
    run(layer())
    run(layer(), target="python")
    run(layer(), stabilize=True)
    with jax.threefry_partitionable(False):
        run(layer())
    monkeypatch.setattr(translations.metadata, "version", lambda name: "99")
    monkeypatch.setattr(translations, "_software", translations._software.__wrapped__)
    run(layer())
    assert len(translated) == 5


def test_an_edit_of_a_backend_changes_its_digest(tmp_path, monkeypatch):
    (tmp_path / "edited_backend").mkdir()
    (tmp_path / "edited_backend/__init__.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    digests = set()
    for text in ("sin", "cos"):
        (tmp_path / "edited_backend/skeleton.jinja").write_text(text)
        digests.add(translations._package_digest("edited_backend"))
    assert len(digests) == 2


def test_another_librarys_primitive_counts_by_what_it_does(translated):
    for definition in (jnp.sin, jnp.cos, jnp.cos):
        primitive = jax.extend.core.Primitive("wave")
        primitive.def_abstract_eval(lambda x: x)
        mlir.register_lowering(primitive, mlir.lower_fun(definition, multiple_results=False))
        assert_close(jaxtrans.jit(lambda x, primitive=primitive: primitive.bind(x), "numpy")(X), definition(X))
    assert len(translated) == 2


def test_a_check_counts_by_its_message():
    def digest(message):
        return fingerprint(jax.make_jaxpr(lambda x: eqx.error_if(x, x < 0, message))(1.0))

    assert None is not digest("negative") == digest("negative") != digest("below zero")


def test_a_parameter_that_cannot_be_read_gives_no_fingerprint():
    assert fingerprint(jax.make_jaxpr(lambda x: jax.pure_callback(np.sin, x, x))(X)) is None


RESTART = """
import sys, jax, jax.numpy as jnp, jaxtrans
from jaxtrans.jitting import translations
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
if sys.argv[2] == "warm":
    translations._transpile = None
def step(key, x):
    body = lambda y, _: (jax.nn.softmax(y) + jax.random.normal(key, (3,)), None)
    return jax.lax.scan(body, x, length=2)[0].at[1].mul(2)
print(jaxtrans.jit(jax.jacrev(step, 1))(jax.random.key(0), jnp.ones(3)).tolist())
"""


@pytest.mark.slow
def test_a_new_process_translates_nothing(tmp_path):
    def output(state):
        command = [sys.executable, "-c", RESTART, str(tmp_path), state]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    assert output("cold") == output("warm") != ""


def test_a_dropped_function_is_not_kept_alive():
    function = layer()
    run(function)
    reference = weakref.ref(function)
    del function
    gc.collect()
    assert reference() is None


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_library_is_unloaded_only_when_xla_is_done_with_it():
    def mapped():
        return {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if ".so" in line}

    jaxtrans.jit(jnp.cumsum)(X).block_until_ready()
    before, slow = mapped(), jax.jit(lambda x: jax.lax.fori_loop(0, 300_000, lambda _, y: jnp.sin(y), x))
    compiled = jaxtrans.jit(lambda x: x * 1.25 + 7).lower(X).compile()
    (library,) = mapped() - before
    pending = compiled(slow(X))
    del compiled
    gc.collect()
    assert_close(pending, slow(X) * 1.25 + 7)
    for _ in range(2):
        gc.collect()
    assert library not in mapped()


def test_cloudpickle_sends_a_jitted_function():
    assert_close(cloudpickle.loads(cloudpickle.dumps(jaxtrans.jit(layer(), "numpy")))(X), layer()(X), 1e-4)
