"""A job's result in Markdown, as the body of Airflow's ``ApprovalOperator``.

Whatever users or the model wrote stands in code spans, and outside tables, where no link or image is made.
"""

import re
from collections.abc import Iterator, Mapping, Sequence

from airflow_provider_rayllm.checkpoint.files import PartitionFiles
from airflow_provider_rayllm.checkpoint.review import Review, ShownRow, worst_results
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.status.shown_rows import shown_rows
from airflow_provider_rayllm.status.summary import Summary

_SAMPLES, _LISTED = 6, 10
_OUTCOMES = {True: "Passed", False: "Failed", None: "Skipped"}


def approval_text(
    storage: Store, summary: Summary, reviews: Mapping[str, Review], waiting: Mapping[str, PartitionFiles]
) -> str:
    """``reviews`` and the files that are ``waiting`` to be published go by their partition's name."""
    rows = sum(files.plan.rows for files in waiting.values())
    what = f"Held back: {rows:,} of {summary.rows_total:,} rows" if waiting else "Nothing is held back"
    lines = [f"**{what}** in {_code(summary.output_path)}.", ""]
    lines += [f"- {_code(name or '.')}: id {_code(reviews[name].id)}" for name in list(waiting)[:_LISTED]]
    lines += [f"- and {len(waiting) - _LISTED:,} more partitions"] * (len(waiting) > _LISTED)
    counts = (summary.rows_total, summary.rows_failed, summary.rows_truncated, summary.rows_empty)
    lines += ["", "| Rows | With an error | Cut off | Empty |", "|--:|--:|--:|--:|"]
    lines.append("| {:,} | {:,} | {:,} | {:,} |".format(*counts))
    if summary.projection:
        lines += ["", f"This is a trial. The full job has {summary.projection.rows:,} rows."]
    if results := worst_results(reviews):
        lines += ["", "### Checks", "", *["Each in its worst partition.", ""] * (len(reviews) > 1)]
    for name, result in results:
        outcome = "Warning" if result.passed is False and not result.is_an_error else _OUTCOMES[result.passed]
        where = f" in {_code(name)}" if name else ""
        lines.append(
            f"- **{outcome}**: {_code(result.name)}{where} is {result.finding}. {_code(result.detail)}"
        )
        lines += (f"  - {_row(row)}" for row in result.examples)
    if samples := list(_samples(storage, list(waiting.values()))):
        lines += ["", "### Some answers", "", *(f"- {_row(row)}" for row in samples)]
    if summary.warnings:
        lines += ["", "### Warnings", "", *(f"- {_code(text)}" for text in summary.warnings)]
    return "\n".join(lines)


def _samples(storage: Store, partitions: Sequence[PartitionFiles]) -> Iterator[ShownRow]:
    """At even steps through all rows."""
    total, first = sum(one.rows_written for files in partitions for one in files.done.values()), 0
    chosen = {step * total // _SAMPLES for step in range(_SAMPLES)}
    for files in partitions:
        for number, marker in sorted(files.done.items()):
            if rows := [row - first for row in chosen if 0 <= row - first < marker.rows_written]:
                yield from shown_rows(storage, files, number, rows, list(zip(files.plan.answer_names)))
            first += marker.rows_written


def _row(row: ShownRow) -> str:
    cells = row.cells.items()
    return ", ".join(f"{_code(name)}: {'null' if cell is None else _code(cell)}" for name, cell in cells)


def _code(text: str) -> str:
    text = "".join(one if one.isprintable() else " " for one in text)
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}" if text.strip() else "empty"
