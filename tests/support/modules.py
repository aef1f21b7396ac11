"""Small functions as IR."""

from jaxtrans.frontend.tracing import trace
from jaxtrans.frontend.translate import translate
from jaxtrans.simplify.inline import inline_calls


def module_of(function, *arguments, **keywords):
    traced = trace(function, arguments)
    return inline_calls(translate(traced.jaxpr, traced.name, traced.signature, **keywords), lambda _: True)


def names_of(module):
    return [op.name for op in module.walk()]
