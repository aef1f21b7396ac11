from jaxtrans.testing import BackendSuite


class TestJs(BackendSuite):
    target = "js"
    lacks = frozenset({"complex", "narrow_floats"})
