"""A pytest suite for any backend. docs/backends.md shows how to use it."""

import pytest

pytest.register_assert_rewrite("jaxtrans.testing.suite")

from jaxtrans.testing.suite import BackendSuite  # noqa: E402

__all__ = ["BackendSuite"]
