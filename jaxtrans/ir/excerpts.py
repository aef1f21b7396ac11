"""Quotes the user's source in reports."""

import linecache

from jaxtrans.ir import Span


def expression_at(span: Span) -> str:
    """The expression's text on one line; empty if the source is not to be had."""
    lines = [line.encode() for line in linecache.getlines(span.file)[span.line - 1 : span.end_line or span.line]]
    if lines:
        lines[-1] = lines[-1][: span.end_column]
        lines[0] = lines[0][span.column :]
    return " ".join(line.decode(errors="replace").strip() for line in lines)
