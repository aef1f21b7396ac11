"""Where equations come from in the user's source, and what the user calls their values."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from jax.extend.core import Var, jaxprs_in_params

from jaxtrans.frontend.marks import recomputed_for_mending
from jaxtrans.frontend.names.assignments import Site, name_values
from jaxtrans.frontend.names.routines import span_at
from jaxtrans.frontend.names.stacks import Frame, Owner, Stacks, owner_of
from jaxtrans.frontend.version import is_pmap, opened
from jaxtrans.ir.nodes import CallSite, Span, shared_depth


@dataclass(frozen=True)
class _Context:
    """What the equations around a jaxpr say about it; its own name stacks start afresh."""

    derivatives: int = 0
    backward: bool = False
    tangents: int = 0
    anonymous: bool = False
    """It is part of a function of JAX's own, whose cached equations may carry the stack of some earlier call."""
    recomputes: bool = False
    """It is the backward pass of a checkpoint, which starts by computing the forward one again."""
    is_rule: bool = False
    """It is a `while` loop in a backward pass. JAX cannot transpose one, so a custom rule has written it."""


class Sources:
    """Serves one translation. Ask for a jaxpr's `names` before its spans, and before those of the jaxprs in it."""

    def __init__(self) -> None:
        self._stacks = Stacks()
        self._span = functools.cache(_span)
        # Both are keyed by `id`, and hold the object so that the id stays its own.
        self._contexts: dict[int, tuple[object, _Context]] = {}
        self._sites: dict[int, Site] = {}
        self._forward_frames: set[Frame] = set()

    def span(self, eqn: Any, caller: Span | None = None) -> Span | None:
        """The innermost expression of the user's behind `eqn`, or else of a library's. `caller` led to its jaxpr."""
        site = self._sites.get(id(eqn)) or self._site(eqn, _Context())
        if site.frame is None:
            return None
        stack, frames = (caller.stack, caller.frames) if caller else ((), ())
        return self._span(site.frame, site.backward, stack + site.calls, frames, site.tangents > 0)

    def names(self, jaxpr: Any, parameters: Sequence[str | None] | None = None) -> dict[Var, str]:
        """Names for some variables of `jaxpr`, not of nested ones. `parameters` replace those that JAX recorded."""
        _, context = self._contexts.get(id(jaxpr.eqns), (None, _Context()))
        sites = [self._site(eqn, context) for eqn in jaxpr.eqns]
        if context.recomputes:
            sites = _with_cotangents_followed(sites)
        # The frames that all equations share are the callers', and may be those of an earlier call.
        stacks = {site.frame.stack for site in sites if site.frame}
        shared = shared_depth(stacks)
        own = {
            stack[-1]: () if context.anonymous else tuple(frame.site for frame in stack[shared:]) for stack in stacks
        }
        for site in sites:
            self._sites[id(site.eqn)] = site._replace(calls=own[site.frame] + site.calls) if site.frame else site
            for inner in jaxprs_in_params(site.eqn.params):
                is_function = context.anonymous or site.eqn.primitive.name not in ("scan", "while", "cond")
                anonymous = is_function and _definition(inner) is None and not is_pmap(inner)
                recomputes = site.eqn.primitive.name == "remat2" and site.eqn.params["differentiated"]
                is_still_rule = context.is_rule and not _transformations(site.eqn)
                is_rule = site.backward and (is_still_rule or site.eqn.primitive.name == "while")
                inherited = _Context(site.derivatives, site.backward, site.tangents, anonymous, recomputes, is_rule)
                self._contexts[id(inner.eqns)] = inner.eqns, inherited
        if context.anonymous:
            return {}
        if parameters is None:
            parameters = [] if context.backward else self._parameter_names(jaxpr)
        known = {var: name for var, name in zip(jaxpr.invars, parameters) if name}
        self._forward_frames.update(site.frame for site in sites if site.frame and not site.backward)
        return name_values(sites, jaxpr.outvars, known, context.derivatives > 0, self._forward_frames)

    def _site(self, eqn: Any, context: _Context) -> Site:
        derivatives, backward = context.derivatives, context.backward
        if context.is_rule and _transformations(eqn):
            # The rule differentiates a step by itself, and so runs both passes of it.
            derivatives, backward = 0, False
        for entry in eqn.source_info.name_stack.stack:
            if type(entry).__name__ == "Transform":
                derivatives += entry.name == "jvp"
                backward |= entry.name == "transpose"
            elif entry.name == "rematted_computation":
                backward = False
        frame, tangents, called = self._stacks.innermost(eqn)
        if eqn.params.get("policy") is recomputed_for_mending:
            # `jaxtrans.jit` is lowered without the name stack of its call, which would tell of the derivatives.
            backward |= eqn.params["differentiated"]
            has_lost_its_signature = opened(eqn.params["jaxpr"]).debug_info.arg_names is None
            tangents = max(tangents, int(has_lost_its_signature))
        calls = (called,) if called and not context.anonymous else ()
        return Site(eqn, frame, derivatives, backward, context.tangents + tangents, calls)

    def _parameter_names(self, jaxpr: Any) -> list[str | None]:
        spellings, definition = jaxpr.debug_info.arg_names, _definition(jaxpr)
        if definition is None or spellings is None or len(spellings) != len(jaxpr.invars):
            return []
        filename, line = definition
        return self._stacks.file(filename).parameter_names(line, spellings)


def _transformations(eqn: Any) -> set[str]:
    names = {entry.name for entry in eqn.source_info.name_stack.stack if type(entry).__name__ == "Transform"}
    return names & {"jvp", "transpose"}


def _with_cotangents_followed(sites: Sequence[Site]) -> list[Site]:
    """What uses a cotangent is backward. In a second derivative, newer JAX labels some of that as recomputed."""
    cotangents: set[Var] = set()
    followed = []
    for site in sites:
        backward = site.backward or any(isinstance(x, Var) and x in cotangents for x in site.eqn.invars)
        if backward:
            cotangents.update(site.eqn.outvars)
        followed.append(site._replace(backward=backward))
    return followed


def _definition(jaxpr: Any) -> tuple[str, int] | None:
    """The file and line of the traced function, unless it is one of JAX's or jaxtrans's."""
    filename, line = jaxpr.debug_info.func_filename, jaxpr.debug_info.func_lineno
    return None if filename and owner_of(filename) is Owner.MACHINERY else (filename or "", line or 0)


def _span(
    innermost: Frame,
    backward: bool,
    stack: tuple[CallSite, ...],
    outer_frames: tuple[CallSite, ...],
    is_forward_mode: bool,
) -> Span | None:
    frames = outer_frames + tuple(frame.site for frame in innermost.stack)
    for owner in (Owner.USER, Owner.LIBRARY):
        for frame in reversed(innermost.stack):
            if frame.owner is owner:
                span = span_at(frame.code, frame.position)
                return replace(span, backward=backward, stack=stack, is_forward_mode=is_forward_mode, frames=frames)
    return None
