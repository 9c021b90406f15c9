"""HTML tables, as which notebooks show results."""

from collections.abc import Mapping, Sequence
from html import escape
from itertools import islice

_MAX_ROWS = 50


def render_table(caption: str, columns: Mapping[str, Sequence[object] | None]) -> str:
    """Return a table of the first rows of the `columns` that are not None. All text is escaped."""
    present = {name: values for name, values in columns.items() if values is not None}
    if (row_count := max(map(len, present.values()))) > _MAX_ROWS:
        caption += f" (the first {_MAX_ROWS} of {row_count:,} rows)"
    header = "".join(f"<th>{escape(name)}</th>" for name in present)
    rows = islice(zip(*present.values(), strict=True), _MAX_ROWS)
    body = "".join(f"<tr>{''.join(map(_render_cell, row))}</tr>" for row in rows)
    # The classes stop MathJax from typesetting an id that contains dollar signs.
    return (
        f'<table class="tex2jax_ignore mathjax_ignore"><caption>{escape(caption)}</caption>'
        f"<thead><tr>{header}</tr></thead><tbody>{body}</tbody></table>"
    )


def _render_cell(value: object) -> str:
    text = f"{value:.4g}" if isinstance(value, float) else "" if value is None else str(value)
    return f"<td>{escape(text)}</td>"
