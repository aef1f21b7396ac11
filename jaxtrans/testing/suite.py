"""The tests that every backend has to pass."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxtrans.api import transpile
from jaxtrans.driver.registry import backend_class
from jaxtrans.errors import ArgumentError, ProgramError, UnsupportedError
from jaxtrans.ir import Builder, Constant, Function, Module, Op, Span, Value, attrs, rewrite
from jaxtrans.ir.types import I32
from jaxtrans.program import Program
from jaxtrans.testing.cases import CASES, Case, long_chain, normal

_FEATURES = frozenset({"checks", *(case.needs for case in CASES if case.needs)})


class BackendSuite:
    """Subclass it in a test file, under a name that starts with `Test`, and set `target`."""

    target: ClassVar[str]
    """The name under which the backend is installed."""
    options: ClassVar[dict[str, object] | None] = None
    """The backend's options."""
    lacks: ClassVar[frozenset[str]] = frozenset()
    """What the backend may refuse, but never get wrong: any of `64_bits`, `checks`, `complex`, `narrow_floats` and
    `symbolic_sizes`."""

    @pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
    def test_agrees_with_jax(self, case: Case) -> None:
        with jax.enable_x64(case.needs == "64_bits"), self._needing(case.needs):
            report = self._transpile(case.function, *case.types()).check(*case.arguments)
            assert report, str(report)

    def test_lacks_only_known_features(self) -> None:
        assert set(self.lacks) <= _FEATURES

    def test_takes_any_memory_layout(self) -> None:
        program, x = self._transpile(lambda x: x + x, normal(3, 4)), normal(6, 4)
        for view in (x[::2], x[:3, ::-1], np.asfortranarray(x[:3]), np.broadcast_to(x[0], (3, 4))):
            np.testing.assert_array_equal(program(view), view + view)

    def test_results_outlive_the_next_call(self) -> None:
        program, x = self._transpile(jnp.negative, normal(3)), normal(3)
        first = program(x)
        program(2 * x)
        np.testing.assert_array_equal(first, -x)

    def test_source_is_the_same_every_time(self) -> None:
        first, second = (self._transpile(jax.grad(jax.nn.logsumexp), normal(5)).source for _ in range(2))
        assert first == second

    def test_runs_the_saved_file(self, tmp_path: Path) -> None:
        right, wrong = self._transpile(jnp.sin, normal(3)), self._transpile(jnp.cos, normal(3))
        assert right.verify(right.save(tmp_path / "right"), normal(3))
        assert not right.verify(wrong.save(tmp_path / "wrong"), normal(3))

    def test_one_program_serves_every_size(self) -> None:
        def centered(x: Any) -> Any:
            return (x - x.mean(0)).reshape(-1), jnp.cumsum(x[:, 0]), x.T @ x

        with self._needing("symbolic_sizes"):
            program = self._transpile(centered, jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3"), np.float32))
            for size in (1, 7, 100):
                report = program.check(normal(size, 3))
                assert report, str(report)
            with pytest.raises(ArgumentError):
                program(normal(2, 4))

    @pytest.mark.parametrize("place", ["main", "callee"])
    def test_failed_check_raises_its_message(self, place: str) -> None:
        message = 'say "no" \\ */ ${x} %s\nand é'

        @jax.jit
        def step(fails: Any, x: Any) -> Any:
            return jnp.where(fails, x, long_chain(x))

        def guarded(function: Function) -> Function:
            check = Op("check", (function.body.params[0], Constant(0, I32)), (), attrs.Messages((message,)))
            return replace(function, body=replace(function.body, ops=(check, *function.body.ops)))

        def refuse_true(module: Module) -> Module:
            if place == "main":
                return replace(module, main=guarded(module.main))
            return replace(module, functions={key: guarded(function) for key, function in module.functions.items()})

        with self._needing("checks"):
            program = self._transpile(lambda fails, x: step(fails, step(fails, x)), False, 0.0, passes=[refuse_true])
            np.testing.assert_allclose(program(False, 0.0), step(False, step(False, 0.0)), rtol=1e-4)
            # JAX code raises JAX's own kinds of error.
            with pytest.raises(Exception if backend_class(self.target).traces_jax else ProgramError) as caught:
                jax.block_until_ready(program(True, 0.0))
            assert message in str(caught.value)

    def test_takes_the_mark_of_a_backward_pass(self) -> None:
        def mark_product(builder: Builder, op: Op[Any]) -> Sequence[Value] | None:
            return builder.add(replace(op, span=Span("model.py", 1, backward=True))) if op.name == "mul" else None

        program = self._transpile(
            lambda x: jnp.cumsum(x)[::-1] * x, normal(40), passes=[lambda module: rewrite(module, mark_product)]
        )
        assert program.check(normal(40))

    def test_prints_or_refuses_to(self, capfd: pytest.CaptureFixture[str]) -> None:
        with contextlib.suppress(UnsupportedError):
            self._transpile(lambda x: jax.debug.print("x is {:.1f}", x), 0.0)(2.5)
            jax.effects_barrier()
            assert capfd.readouterr().out == "x is 2.5\n"

    @property
    def _transpile(self) -> Callable[..., Program]:
        return functools.partial(transpile, target=self.target, name="subject", options=self.options)

    @contextlib.contextmanager
    def _needing(self, feature: str | None) -> Iterator[None]:
        with contextlib.suppress(UnsupportedError) if feature in self.lacks else contextlib.nullcontext():
            yield
