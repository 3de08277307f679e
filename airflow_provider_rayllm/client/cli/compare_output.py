"""What ``rayllm compare`` prints."""

import shutil
import textwrap
from collections.abc import Iterator
from itertools import zip_longest

from airflow_provider_rayllm.client.cli.terminal import aligned, printable
from airflow_provider_rayllm.status.compare import wording
from airflow_provider_rayllm.status.compare.result import Answer, ChangedRow, Comparison
from airflow_provider_rayllm.status.report.formats import clipped

_LABEL_CHANGES, _LONGEST_LABEL, _LONGEST_TEXT = 20, 40, 400


def lines_of(result: Comparison) -> Iterator[str]:
    """The findings come last, where they are still in sight after the rows."""
    yield from (f"A: {result.a.output}", f"B: {result.b.output}")
    if rows := result.changed_rows:
        yield from ("", f"Changed rows ({len(rows):,} of {result.rows_changed:,}):")
        yield from (line for row in rows for line in _row(row))
    if changes := result.label_changes:
        labels = [
            [*(printable(clipped(label, _LONGEST_LABEL)) for label in (one.a, one.b)), f"{one.rows:,}"]
            for one in changes[:_LABEL_CHANGES]
        ]
        rest = result.rows_changed - sum(one.rows for one in changes[:_LABEL_CHANGES])
        labels += [["(others)", "", f"{rest:,}"]] * bool(rest)
        yield from (
            "",
            "Changed labels:",
            *(f"  {line}" for line in aligned([["A", "B", "ROWS"], *labels], "<<>")),
        )
    yield from ("", "Settings that differ:" if result.settings else "No setting differs.")
    for name, values in result.settings.items():
        yield f"  {name}"
        yield from _side_by_side(wording.setting(values.a), wording.setting(values.b))
    yield from ("", *aligned([["", "A", "B"], *wording.figures(result)], "<>>"), "")
    yield from (f"{wording.headline(result)}.", wording.matching(result))
    if result.accuracy:
        yield wording.verdict(result.accuracy)
    yield from (f"WARNING: {text}" for text in result.warnings)


def _row(row: ChangedRow) -> Iterator[str]:
    yield ""
    yield from (f"  {name}: {clipped(cell or '', _LONGEST_TEXT)}" for name, cell in row.input.items())
    yield from _side_by_side(_text(row.a), _text(row.b))


def _text(one: Answer) -> str:
    if one.error is not None:
        return f"(error) {one.error}"
    return "(null)" if one.answer is None else one.answer or "(empty)"


def _side_by_side(a: str, b: str) -> Iterator[str]:
    width = max((min(shutil.get_terminal_size().columns, 160) - 13) // 2, 20)
    texts = wording.from_the_difference(a, b, _LONGEST_TEXT)
    columns = [textwrap.wrap(printable(text), width) or [""] for text in texts]
    for at, (left, right) in enumerate(zip_longest(*columns, fillvalue="")):
        yield f"    {'  ' if at else 'A:'} {left:<{width}} | {'  ' if at else 'B:'} {right}".rstrip()
