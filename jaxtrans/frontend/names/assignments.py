"""Finds the value that each assignment in the user's source stands for, and its cotangent.

Equations in a row that share a frame form a group: the work of one expression. A name goes to the one value that leaves
the group. Wherever that is in doubt, no name is given.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax.extend.core import Var, jaxprs_in_params

from jaxtrans.frontend.names.stacks import Frame, Owner
from jaxtrans.frontend.names.syntax import Target, flatten
from jaxtrans.ir.nodes import CallSite

_OUTPUTS_IN_ORDER = frozenset(["jit", "cond", "while", "scan", "split", "top_k", "unstack", "sort"])
_PRODUCTS = frozenset(["mul", "dot_general"])


class Site(NamedTuple):
    """An equation, and how it came about."""

    eqn: Any
    frame: Frame | None
    derivatives: int
    """How many differentiations it has been through."""
    backward: bool
    tangents: int
    """How many of those were in forward mode."""
    calls: tuple[CallSite, ...] = ()
    """From the function that its jaxpr was traced from."""


@dataclass(slots=True)
class _Group:
    """The equations from `start` up to `stop`."""

    frame: Frame
    backward: bool
    holds_gradient: bool
    """Whether the expression takes a gradient, so that both passes are its work."""
    start: int
    stop: int = 0


def name_values(
    sites: Sequence[Site], results: Sequence[Any], known: Mapping[Var, str], has_residuals: bool, forward: Set[Frame]
) -> dict[Var, str]:
    """`known` and more. With `has_residuals`, some results only serve a derivative. `forward`: frames seen so far."""
    namer = _Namer(sites, results, has_residuals)
    names = dict(known)
    # Inner groups close first, so the innermost assignment wins; any of the user's own beats a library's.
    for group in sorted(_assignment_groups(sites), key=lambda group: group.frame.owner is Owner.LIBRARY):
        for var, name in namer.assigned(group):
            if name:
                names.setdefault(var, name)
    if any(site.backward for site in sites):
        for var, name in namer.cotangents(names, forward).items():
            names.setdefault(var, f"d_{name}")
    return names


def _assignment_groups(sites: Sequence[Site]) -> Iterator[_Group]:
    """The forward groups of frames that assign, at every depth of the stack."""
    keys: dict[tuple[Frame | None, bool, bool], list[tuple[Frame, bool]]] = {}
    open_groups: list[_Group] = []
    previous: list[tuple[Frame, bool]] = []
    for index, site in enumerate([*sites, Site(None, None, 0, False, 0)]):
        key = site.frame, site.backward, site.derivatives > 1
        if key not in keys:
            keys[key] = _assigning_frames(site)
        current, shared = keys[key], 0
        if current is previous:
            continue
        while shared < min(len(current), len(previous)) and current[shared][0] is previous[shared][0]:
            open_groups[shared].holds_gradient |= current[shared][1]
            shared += 1
        while len(open_groups) > shared:
            open_groups[-1].stop = index
            yield open_groups.pop()
        open_groups += [_Group(frame, False, holds_gradient, index) for frame, holds_gradient in current[shared:]]
        previous = current


def _assigning_frames(site: Site) -> list[tuple[Frame, bool]]:
    """Those of which the equation is the forward work, outermost first; and whether they hold a whole gradient."""
    frames, holds_gradient = [], False
    for frame in reversed(site.frame.stack if site.frame else ()):
        holds_gradient |= frame.takes_gradient
        if holds_gradient and site.derivatives > 1:
            break
        if (frame.assigned or frame.unpacked) and (holds_gradient or not site.backward):
            frames.append((frame, holds_gradient))
    return frames[::-1]


def _expression_groups(sites: Sequence[Site]) -> list[_Group]:
    """The groups of innermost frames, in both passes."""
    groups: list[_Group] = []
    for index, (_, frame, derivatives, backward, *_) in enumerate(sites):
        if frame is None or derivatives != 1:
            continue
        if not groups or (groups[-1].frame, groups[-1].backward, groups[-1].stop) != (frame, backward, index):
            groups.append(_Group(frame, backward, False, index))
        groups[-1].stop = index + 1
    return groups


class _Namer:
    def __init__(self, sites: Sequence[Site], results: Sequence[Any], has_residuals: bool) -> None:
        self._sites, self._has_residuals = sites, has_residuals
        self._results = {var: place for place, var in reversed(list(enumerate(results))) if isinstance(var, Var)}
        self._inputs = [[var for var in site.eqn.invars if isinstance(var, Var)] for site in sites]
        self._made_by = {var: index for index, site in enumerate(sites) for var in site.eqn.outvars}
        self._last_use = {var: index for index, inputs in enumerate(self._inputs) for var in inputs}
        self._last_forward_use = {
            var: index for index, inputs in enumerate(self._inputs) if not sites[index].backward for var in inputs
        }

    def assigned(self, group: _Group) -> list[tuple[Var, str | None]]:
        """The group's values with the names that its frame assigns."""
        frame, last = group.frame, self._sites[group.stop - 1]
        if isinstance(frame.assigned, str):
            if (value := self._value(group)) is None:
                return []
            has_tangent = last.tangents and last.derivatives and not group.holds_gradient
            tangents = self._leaving(group, self._last_forward_use)[1:] if has_tangent else []
            return [(value, frame.assigned), *((tangent, _tangent_name(frame.assigned)) for tangent in tangents)]
        if last.frame is not frame or last.backward:
            return []
        if frame.assigned:
            return _unpack_outputs(last, frame.assigned)
        outputs = (var for site in self._sites[group.start : group.stop] for var in site.eqn.outvars)
        values = [var for var in outputs if self._last_use.get(var, group.stop) >= group.stop]
        names = flatten(frame.unpacked)
        if last.tangents == 1 and len(values) == 2 * len(names):
            # One equation gives all the values, and another their tangents; or each tangent follows its value.
            is_at_once = len({self._made_by[var] for var in values}) == 2
            pairs = zip(values[: len(names)], values[len(names) :]) if is_at_once else zip(values[::2], values[1::2])
            return [each for pair, name in zip(pairs, names) for each in zip(pair, (name, _tangent_name(name)))]
        return list(zip(values, names)) if len(values) == len(names) and not last.tangents else []

    def cotangents(self, names: Mapping[Var, str], forward_frames: Set[Frame]) -> dict[Var, str]:
        """For some cotangents, the name of what they belong to."""
        passes: dict[tuple[Frame, bool], list[_Group]] = defaultdict(list)
        groups = _expression_groups(self._sites)
        for group in groups:
            passes[group.frame, group.backward].append(group)
        # An expression that ran several times, in a Python loop, is transposed in the reverse order.
        partners = {
            backward.start: forward
            for (frame, is_backward), backwards in passes.items()
            if is_backward and len(backwards) == len(forwards := passes.get((frame, False), []))
            for backward, forward in zip(backwards, reversed(forwards))
        }
        found: dict[Var, str] = {}
        for group in groups:
            if not group.backward or group.frame not in forward_frames:
                continue
            partner = partners.get(group.start)
            value = partner and self._value(partner)
            name = names.get(value, group.frame.assigned) if value else group.frame.assigned
            if isinstance(name, str) and (incoming := self._incoming_cotangent(group)):
                found.setdefault(incoming, name)
            if partner:
                found.update({var: names[of] for var, of in self._outgoing_cotangents(group, partner) if of in names})
        return found

    def _leaving(self, group: _Group, last_use: Mapping[Var, int]) -> list[Var]:
        outputs = (var for site in self._sites[group.start : group.stop] for var in site.eqn.outvars)
        return [var for var in outputs if last_use.get(var, -1) >= group.stop or var in self._results]

    def _value(self, group: _Group) -> Var | None:
        """The value of a forward group's expression, as opposed to its residuals and tangents."""
        last = self._sites[group.stop - 1]
        if group.holds_gradient or not last.derivatives:
            values = self._leaving(group, self._last_use)
            is_whole = len(values) == 1 and not self._is_hoisted(values[0], group)
            return values[0] if is_whole else None
        values, is_innermost = self._leaving(group, self._last_forward_use), last.frame is group.frame
        if last.tangents:
            # A value is computed before its tangent. One that leaves alone may be either.
            is_pair = len(values) == 2 and self._made_by[values[0]] != self._made_by[values[1]]
            values = values[:1] if is_pair and is_innermost and last.tangents == 1 else []
        elif self._has_residuals and len(values) > 1:
            # Results come before residuals.
            used = [var for var in values if self._last_forward_use.get(var, -1) >= group.stop]
            values = used or ([min(values, key=self._results.__getitem__)] if is_innermost else [])
        if len(values) != 1 or self._is_hoisted(values[0], group) or self._follows_unused(values[0], group):
            return None
        return values[0]

    def _is_hoisted(self, value: Var, group: _Group) -> bool:
        """Whether JAX moved it out of a loop, perhaps with only a part of its expression."""
        user = self._sites[self._last_use[value]].frame if value in self._last_use else None
        return user is not None and user.stack[0].code is not group.frame.stack[0].code

    def _follows_unused(self, value: Var, group: _Group) -> bool:
        """Whether the expression's true value may be one that nothing uses, and `value` a residual."""
        for site in self._sites[group.start : self._made_by[value] + 1]:
            outputs = site.eqn.outvars
            if value in outputs:
                return bool(outputs[0] is not value)
            if outputs and not any(var in self._last_use or var in self._results for var in outputs):
                return True
        return False

    def _entering(self, group: _Group, keep: Callable[[Any], bool] = lambda _: True) -> set[Var]:
        indices = (index for index in range(group.start, group.stop) if keep(self._sites[index].eqn))
        return {var for index in indices for var in self._inputs[index] if self._made_by.get(var, -1) < group.start}

    def _incoming_cotangent(self, group: _Group) -> Var | None:
        # An `add_any` adds to what other expressions have contributed to an operand's cotangent.
        entering = self._entering(group, lambda eqn: eqn.primitive.name != "add_any")
        cotangents = [var for var in entering if var in self._made_by and self._sites[self._made_by[var]].backward]
        is_call = any(len(site.eqn.outvars) > 1 for site in self._sites[group.start : group.stop])
        return cotangents[0] if len(cotangents) == 1 and not is_call else None

    def _outgoing_cotangents(self, group: _Group, partner: _Group) -> Iterator[tuple[Var, Var]]:
        """Values that leave a backward group, each with the one operand of the forward group that it can belong to."""
        operands: dict[object, list[Var]] = defaultdict(list)
        for operand in self._entering(partner):
            operands[_type(operand)].append(operand)
        is_product = partner.stop - partner.start == 1 and self._sites[partner.start].eqn.primitive.name in _PRODUCTS
        for var in self._leaving(group, self._last_use):
            candidates = operands[_type(var)]
            if len(candidates) == 2 and is_product:
                # The cotangent of one factor is computed from the other.
                factors = self._factors(var, group)
                candidates = [operand for operand in candidates if operand not in factors]
            if len(candidates) == 1:
                yield var, candidates[0]

    def _factors(self, var: Var, group: _Group) -> list[Var]:
        """The inputs of the product within `group` that `var` is a sum or a rearrangement of."""
        while (index := self._made_by.get(var, -1)) >= group.start and self._inputs[index]:
            if self._sites[index].eqn.primitive.name in _PRODUCTS:
                return self._inputs[index]
            var = max(self._inputs[index], key=lambda operand: self._made_by.get(operand, -1))
        return []


def _tangent_name(name: str | None) -> str | None:
    return name and f"{name}_tangent"


def _type(var: Any) -> object:
    return getattr(var.aval, "shape", None), getattr(var.aval, "dtype", None)


def _unpack_outputs(site: Site, target: Target) -> list[tuple[Var, str | None]]:
    """Names for `a, b = call(...)`, where the call is one equation with an output for each name."""
    eqn, outputs = site.eqn, site.eqn.outvars
    primitive = eqn.primitive.name
    if primitive not in _OUTPUTS_IN_ORDER or not isinstance(target, tuple):
        return []
    bodies = list(jaxprs_in_params(eqn.params))
    kinds = {body.debug_info.traced_for for body in bodies}
    if primitive == "scan":
        # Carries keep their type, where rows are stacked.
        outputs = [var for var, step in zip(outputs, bodies[0].outvars) if _type(var) == _type(step)]
    elif site.derivatives:
        return []
    if "fori_loop" in kinds:
        # The counter is carried too, and by a `while` also its limit.
        outputs = outputs[1 if primitive == "scan" else 2 :]
    elif primitive == "scan":
        target = target[0] if kinds == {"scan"} and len(target) == 2 else None
    names = flatten(target)
    return list(zip(outputs, names)) if len(names) == len(outputs) else []
