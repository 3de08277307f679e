"""``rayllm status``: how far an output is, and what failed."""

from __future__ import annotations

import argparse
import json
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from airflow_provider_rayllm.client.cli.options import access_from_environment
from airflow_provider_rayllm.client.cli.terminal import aligned, printable

if TYPE_CHECKING:
    from airflow_provider_rayllm.status.overview import Overview
    from airflow_provider_rayllm.status.report.advice import Advice

_COUNTS = ("{rows_done:,}/{rows_total:,}", "{rows_failed:,}", "{shards_done:,}/{shards_total:,}")


def add_parser(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "status",
        help="show how far an output is, and what failed",
        description="Show each partition of an output, and each failed shard with its cause.",
    )
    parser.add_argument("output", metavar="OUTPUT", help="the output folder, local or in a bucket")
    parser.add_argument("--json", action="store_true", help="print the summary as JSON, and nothing else")
    parser.set_defaults(handler=_status)


def _status(args: argparse.Namespace) -> int:
    from airflow_provider_rayllm.io.storage.router import Storage
    from airflow_provider_rayllm.status.overview import read_overview

    access = access_from_environment()
    storage = Storage(access)
    overview = read_overview(storage, args.output)
    if args.json:
        print(json.dumps(overview.to_json()))
        return 0

    from airflow_provider_rayllm.status.report.advice import advise, command_for

    advice = advise(storage, overview)
    for line in _lines(overview, advice):
        print(_printable(line))
    if advice.retry is not None:
        print(_printable(f"  {command_for(storage, overview, advice.retry, access.s3.endpoint_url)}"))
    return 0


def _lines(overview: Overview, advice: Advice) -> Iterator[str]:
    """What to do comes last, where it is still in sight after a long list."""
    from airflow_provider_rayllm.client.cli.summary_output import format_summary

    yield from format_summary(overview.summary.model_copy(update={"failed_shards": {}})).splitlines()
    yield ""
    yield from _partition_table(overview)
    if causes := overview.row_causes:
        yield from ("", "Rows with an error:")
        examples = overview.error_examples
        yield from (f"  {count:>7,}  {examples.get(cause, cause)}" for cause, count in causes.items())
    if overview.failures:
        yield from ("", "Failed shards:")
        yield from (f"  {name}: {cause}" for name, cause in overview.shard_causes.items())
    yield from ("", f"{advice.headline}.")
    if advice.action:
        yield advice.action


def _partition_table(overview: Overview) -> Iterator[str]:
    from airflow_provider_rayllm.status.report.formats import clipped, duration

    rows = [["PARTITION", "STATE", "ROWS", "ERRORS", "SHARDS", ""]]
    for one in overview.metrics:
        note = clipped((one["error"] or "").partition(":\n")[0], 300)  # without its list, which follows
        if one["state"] == "silent":
            note = f"no sign of its job for {duration(overview.read_at - (one['updated_at'] or 0))}"
        elif one["shards_failed"]:
            note = f"{one['shards_failed']:,} failed"
        if one["state"] == "held" or one["error_code"] == "check_failed":
            note = f"id {one['review_id']}  {note}"
        elif reasons := [check["reason"] for check in one["checks"] if check["reason"]]:
            note = f"{one['published_by']} published it past a check: {clipped(reasons[0], 300)}"
        counts = [count.format_map(one) for count in _COUNTS]
        rows.append([one["partition"] or ".", one["state"], *counts, note])
    return aligned(rows, "<<>>><")


def _printable(line: str) -> str:
    """Causes quote rows, and can have several lines."""
    return printable(re.sub(r"\s", " ", line))
