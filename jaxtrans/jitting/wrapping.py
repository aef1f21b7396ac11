"""Puts `jax.jit` around a marked call of the user's function.

JAX then owns the cache, the keywords, the results, the debugging modes and every transformation. Nothing of ours runs
again until the marked call is lowered.
"""

import functools
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax

from jaxtrans.driver.registry import backend_class
from jaxtrans.frontend.marks import Mark, Request, recomputed_for_mending
from jaxtrans.jitting import lowering

# The marked call needs these too. All other keywords are about the outermost call.
_ARGUMENT_KEYWORDS = ("static_argnums", "static_argnames", "donate_argnums", "donate_argnames")

# JAX caches by the function that it is given, so jitting a function again must give it the same one.
_callers_by_function_id: dict[int, dict[str, "_MarkedCaller"]] = {}


def jit(
    f: Callable[..., Any] | None = None,
    /,
    target: str = "cpp",
    stabilize: bool = False,
    options: Mapping[str, object] | None = None,
    **keywords: Any,
) -> Any:
    """`jax.jit(f, **keywords)`, whose work is done by source that is emitted for `target`.

    `stabilize` and `options` are those of `transpile`, and hold for every derivative too. Without `f`, it gives a
    decorator.
    """
    request = Request(target, bool(stabilize), backend_class(target)(options).options)
    for key in keywords.keys() & _ARGUMENT_KEYWORDS:
        if isinstance(keywords[key], Iterable) and not isinstance(keywords[key], str):
            keywords[key] = tuple(keywords[key])
    # It only shortens a jaxpr. But JAX runs a call at the top of one by itself, and never lowers it as a call.
    keywords.pop("inline", None)

    def decorate(f: Callable[..., Any]) -> Any:
        if not callable(f):
            raise TypeError(f"Expected a callable value, got {f}")
        argument_keywords = {key: keywords[key] for key in _ARGUMENT_KEYWORDS if key in keywords}
        jitted = jax.jit(_caller_of(f, request, argument_keywords), **keywords)
        vars(jitted).update({**getattr(f, "__dict__", {}), **vars(jitted), "__wrapped__": f})
        return jitted

    return decorate if f is None else decorate(f)


def _caller_of(f: Callable[..., Any], request: Request, argument_keywords: dict[str, Any]) -> "_MarkedCaller":
    if id(f) not in _callers_by_function_id:
        weakref.finalize(f, _callers_by_function_id.pop, id(f), None)
    callers = _callers_by_function_id.setdefault(id(f), {})
    caller = _MarkedCaller(weakref.ref(f), request, argument_keywords)
    return callers.setdefault(repr((request, argument_keywords)), caller)


class _MarkedCaller:
    """Looks like the user's function, and calls it in a marked `jit`. It does not keep that function alive."""

    # JAX copies a function's `__dict__` to the jitted one.
    __slots__ = ("__dict__", "__weakref__", "_argument_keywords", "_function", "_request")

    def __init__(self, function: Callable[[], Any], request: Request, argument_keywords: dict[str, Any]) -> None:
        self._function, self._request, self._argument_keywords = function, request, argument_keywords
        for name in functools.WRAPPER_ASSIGNMENTS:
            if hasattr(function(), name):
                setattr(self, name, getattr(function(), name))
        self.__name__ = _name_of(function())
        lowering.install()

    @property
    def __wrapped__(self) -> Any:
        return self._function()

    def __reduce__(self) -> tuple[Any, ...]:
        """For cloudpickle, which a jitted function needs anyway."""
        function = self._function()
        return _MarkedCaller, (lambda: function, self._request, self._argument_keywords)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function, request = self._function(), self._request
        if jax.config.values["jax_disable_jit"]:
            return function(*args, **kwargs)

        @functools.wraps(function, updated=())
        def marked(*args: Any, **kwargs: Any) -> Any:
            if not request.stabilize:
                return function(*args, **kwargs)
            # Mending has to see the forward and the backward pass in one program, so the latter recomputes the former.
            return jax.checkpoint(lambda: function(*args, **kwargs), prevent_cse=False, policy=recomputed_for_mending)()

        marked.__name__ = Mark.of(self.__name__, request)
        return jax.jit(marked, **self._argument_keywords)(*args, **kwargs)


def _name_of(function: Callable[..., Any]) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))
