import jax
import pytest

from jaxtrans.loops.compiler import observing
from jaxtrans.loops.verifier import verify

# For pmap and shard_map. It has to be set before JAX starts.
jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture(autouse=True, scope="session")
def verified_loops():
    """Whatever a test lowers to loops is verified after each pass."""
    with observing(lambda stage: verify(stage.procedure, stage.has_scopes)):
        yield
