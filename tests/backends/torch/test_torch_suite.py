"""The suite that every backend passes."""

import pytest

from jaxtrans.testing import BackendSuite


@pytest.mark.torch
class TestTorch(BackendSuite):
    target = "torch"
