"""JAX's settings: those that a program was traced under, and those that must not reach jaxtrans's own JAX code."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax

# These change what a function computes, so it has to be traced again under the same values.
_MEANINGFUL = "enable_x64 threefry_partitionable default_prng_impl default_matmul_precision softmax_custom_jvp".split()
# These only make JAX refuse what is otherwise valid, such as a decomposition that broadcasts.
_LENIENT = {
    "numpy_rank_promotion": "allow",
    "numpy_dtype_promotion": "standard",
    "legacy_prng_key": "allow",
    "allow_f16_reductions": True,
    "debug_nans": False,
    "debug_infs": False,
    "debug_key_reuse": False,
    "check_tracer_leaks": False,
    "transfer_guard": "allow",
}
# What the functions of `jax.random` consult. JAX's versions differ in which of these they have.
_DEFAULT_RANDOM = {
    "jax_threefry_partitionable": True,
    "jax_random_seed_offset": 0,
    "jax_legacy_random_uniform": True,
    "jax_random_normal_mode": "low",
    "jax_high_dynamic_range_gumbel": False,
}


@dataclass(frozen=True)
class Settings:
    """The values, by name without `jax_`, of the settings that give a function its meaning."""

    values: Mapping[str, Any]

    @classmethod
    def current(cls, **changes: Any) -> "Settings":
        return cls({name: getattr(jax, name).value for name in _MEANINGFUL} | changes)

    @property
    def x64(self) -> bool:
        return bool(self.values["enable_x64"])

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Inside the block, this thread has these settings and none of JAX's optional strictness."""
        with contextlib.ExitStack() as stack:
            for name, value in {**_LENIENT, **self.values}.items():
                stack.enter_context(getattr(jax, name)(value))
            yield


def x64_enabled() -> bool:
    """Whether JAX's 64-bit mode is on, here and now."""
    return bool(jax.enable_x64.value)


def has_default_random_bits() -> bool:
    """Whether a function of `jax.random` gives here what it will give where the emitted code runs."""
    return all(getattr(jax.config, name, default) == default for name, default in _DEFAULT_RANDOM.items())
