"""What ``rayllm preview`` prints."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from airflow_provider_rayllm.client.cli.preview_rows import Preview, PreviewRow
from airflow_provider_rayllm.client.cli.terminal import printable
from airflow_provider_rayllm.engines.protocol import Request
from airflow_provider_rayllm.io.sources.documents.bundle import is_a_bundle
from airflow_provider_rayllm.io.storage.values import json_line
from airflow_provider_rayllm.status.report.formats import counted
from airflow_provider_rayllm.tasks.conversations import transcript

_LISTED = 10
_SHOWN_AT_EACH_END = 1000


def print_json(preview: Preview, limit: int | None) -> None:
    """Rows go to standard output, and the totals for a model to standard error."""
    totals = _Totals()
    for row in preview.rows(limit):
        totals.add(row)
        line: dict[str, object] = {"row": row.values, "prompt": row.prompt, "error": row.error}
        if preview.column:
            line |= {"column": preview.column, "skipped": row.is_skipped}
        if row.request and row.request.messages:
            line["messages"] = row.request.messages
        if row.request and (tools := _tools_of(row.request)):
            line["tools"] = tools
        if preview.counter:
            line["prompt_tokens"] = row.tokens
            line["rendered_prompt"] = row.request and preview.counter.text_of(row.request)
        # JSON is UTF-8, whatever the terminal's encoding.
        sys.stdout.buffer.write(json_line(line).encode(errors="backslashreplace"))
    sys.stdout.buffer.flush()
    if preview.counter and not preview.spec.row_function:
        is_whole = (limit is None or totals.rows < limit) and not preview.spec.is_a_trial
        lines = totals.lines(preview, preview.rows_total) if is_whole else _sampled_totals(preview)
        print(*map(printable, [*_heading(preview), *lines]), sep="\n", file=sys.stderr)
    _print_warnings(preview)


def print_for_people(preview: Preview, limit: int | None) -> None:
    dialects = Counter(preview.source.describe(scan.dialect) for scan in preview.scans.values())
    if preview.documents:
        dialects = Counter(dict.fromkeys(dialects, preview.documents.count))
    lines = [f"{counted(preview.rows_total, 'row')} in {counted(dialects.total(), 'file')}"]
    lines += [f"  {counted(count, 'file')}: {text}" for text, count in dialects.most_common(_LISTED)]
    if names := [partition.name for partition in preview.partitions if partition.name]:
        shown = names if len(names) <= 3 else [names[0], "...", names[-1]]
        lines.append(f"{counted(len(names), 'partition')}: {', '.join(shown)}")
    lines.append("Columns: " + ", ".join(f"{field.name} ({field.type})" for field in preview.schema))
    if preview.explosion:
        lines.append(f"The output gets a row for each item of {'.'.join(preview.explosion.path)}.")
    if preview.spec.is_a_trial:
        lines.append("The rows below are those of the trial that limit and sample ask for.")
    lines = [*(lines if preview.is_first else ()), *_heading(preview)]
    for row in preview.rows(limit):
        lines += ["", _place(row) + ("" if row.tokens is None else f", {counted(row.tokens, 'token')}")]
        if row.request:
            lines += _lines_of(preview, row.request)
        elif row.prompt:
            lines.append(f"  | {row.prompt}")
        if row.is_blank:
            lines.append("  only white space, which is not asked")
        if row.error or row.is_skipped:
            lines.append(f"  error: {row.error}" if row.error else "  left out by when")
    print(*map(printable, [*lines, ""]), sep="\n", flush=True)
    print(*map(printable, _sampled_totals(preview)), sep="\n", flush=True)
    _print_warnings(preview)


def _heading(preview: Preview) -> Iterator[str]:
    if preview.column:
        yield from ("", f"== The column {preview.column} ==")
    if preview.waits_for:
        yield f"It uses {', '.join(preview.waits_for)}. The figures below lack those answers."


def _sampled_totals(preview: Preview) -> Iterator[str]:
    if preview.spec.row_function:
        return iter(
            ["These are each row's first request. For what all of them cost, run a trial with --limit."]
        )
    if preview.audio:
        return iter(["Only these recordings' headers were read. With --json, those of all are."])
    return _Totals(preview.sample()).lines(preview, preview.rows_sampled)


def _print_warnings(preview: Preview) -> None:
    for warning in preview.warnings():
        print(printable(f"WARNING: {warning}"), file=sys.stderr)


def _tools_of(request: Request) -> Any:
    return (request.chat_template_kwargs or {}).get("tools")


def _lines_of(preview: Preview, request: Request) -> Iterator[str]:
    if preview.counter and (rendered := preview.counter.text_of(request)):
        texts = [rendered]
    else:
        texts = [transcript([one]) for one in request.messages or ()] or [request.text or ""]
        texts += [f"tools: {json_line(tools)}"] if (tools := _tools_of(request)) else []
    for text in texts:
        if (cut := len(text) - 2 * _SHOWN_AT_EACH_END) > 100:
            text = (
                f"{text[:_SHOWN_AT_EACH_END]} ... ({cut:,} more characters) ... {text[-_SHOWN_AT_EACH_END:]}"
            )
        yield from (f"  | {line}" for line in text.split("\n"))


class _Totals:
    def __init__(self, rows: Iterable[PreviewRow] = ()) -> None:
        self.rows = self._skipped = self._failed = self._too_long = 0
        self._tokens = self._longest = self._most_generated = self._further_pieces = 0
        self._examples: dict[bool, list[str]] = {True: [], False: []}
        for row in rows:
            self.add(row)

    def add(self, row: PreviewRow) -> None:
        self.rows += 1
        self._skipped += row.is_skipped
        self._further_pieces += bool(row.piece and row.piece.number)
        self._longest = max(self._longest, row.tokens or 0)
        if row.error is None:
            self._tokens += row.tokens or 0
            self._most_generated += row.max_generated_tokens
            return
        self._failed += 1
        self._too_long += row.is_too_long
        if len(examples := self._examples[row.is_too_long]) < _LISTED:
            cause = counted(row.tokens or 0, "token") if row.is_too_long else row.error
            examples.append(f"  {cause}" if cause.startswith(row.path) else f"  {_place(row)}: {cause}")

    def lines(self, preview: Preview, rows_read: int) -> Iterator[str]:
        is_exact = rows_read == preview.rows_total

        def for_all(amount: int) -> str:
            return f"{amount:,}" if is_exact else f"about {round(amount * preview.rows_total / rows_read):,}"

        yield "The whole input:" if is_exact else f"The whole input, estimated from {rows_read:,} rows:"
        if preview.spec.filters:
            yield f"Rows that the filters leave out: {for_all(rows_read - self.rows + self._further_pieces)}"
        if preview.spec.chunk:
            yield f"Rows that chunk makes: {for_all(self.rows)}"
        if preview.has_conditions:
            yield f"Rows that when leaves out: {for_all(self._skipped)}"
        if preview.counter:
            mean = self._tokens / max(1, self.rows - self._failed - self._skipped)
            yield f"Prompt tokens: {for_all(self._tokens)} (mean {mean:,.0f}, longest {self._longest:,})"
            if self._most_generated:
                yield f"Generated tokens, at most: {for_all(self._most_generated)}"
            if length := preview.counter.max_model_len:
                yield f"Rows too long for the model's {length:,} tokens: {for_all(self._too_long)}"
                yield from self._examples[True]
            else:
                yield "The model's length is unknown. To check it, set max_model_len in vllm_kwargs."
        kind = "other errors" if preview.counter else "errors"
        yield f"Rows with {kind}: {for_all(self._failed - self._too_long)}"
        yield from self._examples[False]


def _place(row: PreviewRow) -> str:
    place = f"{row.path}, row {row.number}"
    if is_a_bundle(row.path):
        place = str(row.values["path"]) + (f", page {page}" if (page := row.values.get("page")) else "")
    piece = row.piece and f", chunk {row.piece.number} (characters {row.piece.start:,} to {row.piece.end:,})"
    return place + (piece or "")
