"""The list of changes that the user sees."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from jaxtrans.ir import Builder, Span, Value
from jaxtrans.ir.excerpts import expression_at

_LONGEST_QUOTE = 40
_MOST_QUOTES = 3


@dataclass(frozen=True)
class Rewrite:
    """One change that `stabilize` or `widen` made."""

    kind: Literal["mask", "exponential", "root", "cancellation", "limit", "precision"]
    change: str
    span: Span | None
    mask: Span | None = None
    """For a guard: the expression that discards the value."""

    def mark(self, b: Builder, value: Value) -> Value:
        """A later rewrite may supersede this one. The barrier holds its place, and dies if it is not needed."""
        return b.op("optimization_barrier", [value], value.type, self)


def listed(rewrites: Iterable[Rewrite]) -> tuple[str, ...]:
    """One entry for each of the user's lines. What is changed inside a library counts for the line that calls it."""
    by_line = defaultdict[tuple[str, int], defaultdict[str, list[Rewrite]]](lambda: defaultdict(list))
    for rewrite in rewrites:
        own = rewrite.span and rewrite.span.in_users_code
        by_line[(own.file, own.line) if own else ("", 0)][rewrite.change].append(rewrite)
    return tuple(
        (f"{file}:{line}: " if file else "") + "; ".join(map(_described, changes.values()))
        for (file, line), changes in sorted(by_line.items())
    )


def _described(alike: Sequence[Rewrite]) -> str:
    text, spans = alike[0].change, [x.span.in_users_code for x in alike if x.span]
    if alike[0].kind == "mask":
        masks = _outermost([x.mask.in_users_code for x in alike if x.mask and any(site.span for site in x.mask.frames)])
        text += f" for what {_quoted(masks, _LONGEST_QUOTE) or 'a mask'} leave{'' if len(masks) > 1 else 's'} out"
    if spans:
        text += f", in {'the gradient of ' if all(x.backward for x in spans) else ''}{_quoted(_outermost(spans))}"
    return text


def _outermost(spans: Sequence[Span]) -> list[str]:
    """The expressions that are not part of another of them."""
    texts = {span.as_forward(): expression_at(span) or span.function for span in spans}
    return list(dict.fromkeys(text for span, text in texts.items() if not any(x.encloses(span) for x in texts)))


def _quoted(texts: Sequence[str], longest: int | None = None) -> str:
    quotes = [f"{text[:longest]}..." if longest and len(text) > longest else text for text in texts[:_MOST_QUOTES]]
    return " and ".join([*quotes, *([f"{len(texts) - len(quotes)} more"] if texts[_MOST_QUOTES:] else [])])
