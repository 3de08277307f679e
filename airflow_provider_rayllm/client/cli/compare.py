"""``rayllm compare``: what changed between two runs, and whether for the better."""

from __future__ import annotations

import argparse
import json
import math

from airflow_provider_rayllm.client.cli.options import access_from_environment
from airflow_provider_rayllm.errors import ConfigError

_ROWS_IN_A_TERMINAL, _ROWS_ON_A_PAGE = 10, 500


def add_parser(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "compare",
        help="show which answers differ between two outputs",
        description="Show which answers differ between two outputs, with their tokens, cost and settings.",
    )
    add = parser.add_argument
    add("a", metavar="A", help="an output or one of its partitions, local or in a bucket")
    add("b", metavar="B", nargs="?", help="another; without it, A is compared with the run that it replaces")
    add(
        "--key",
        action="append",
        default=[],
        metavar="COLUMN",
        help="match rows by this column, and not by their input; repeat it for several",
    )
    add("--labels", metavar="COLUMN", help="the right answers, for each side's accuracy")
    add("--column", metavar="NAME", help="one of output_columns, or a field such as response.total")
    add(
        "--tolerance",
        type=float,
        metavar="SHARE",
        help="numbers and vectors are equal within this share of their size; by default 0.01 for embed and "
        "score, and else 0",
    )
    add(
        "--rows",
        type=int,
        metavar="N",
        help=f"changed rows to show; by default {_ROWS_IN_A_TERMINAL}, or {_ROWS_ON_A_PAGE} with --html",
    )
    add("--gpu-hour-price", type=float, metavar="PRICE", help="for the cost; by default each job's own")
    add("--json", action="store_true", help="print the comparison as JSON, and nothing else")
    add("--html", metavar="FILE", help="write it as one self-contained page, local or in a bucket")
    parser.set_defaults(handler=_compare)


def _compare(args: argparse.Namespace) -> int:
    from airflow_provider_rayllm.client.cli.compare_output import lines_of
    from airflow_provider_rayllm.client.cli.terminal import printable
    from airflow_provider_rayllm.io.storage.paths import normalize
    from airflow_provider_rayllm.io.storage.router import Storage
    from airflow_provider_rayllm.status.compare.comparison import compare
    from airflow_provider_rayllm.status.report.comparison import render_comparison

    for name in ("tolerance", "rows", "gpu_hour_price"):
        if not 0 <= (getattr(args, name) or 0) < math.inf:
            raise ConfigError(f"--{name.replace('_', '-')} must be a number, and not below 0.")
    storage, usual = Storage(access_from_environment()), _ROWS_ON_A_PAGE if args.html else _ROWS_IN_A_TERMINAL
    result = compare(
        storage,
        args.a,
        args.b,
        keys=args.key,
        column=args.column or "",
        labels=args.labels,
        tolerance=args.tolerance,
        gpu_hour_price=args.gpu_hour_price,
        rows_shown=usual if args.rows is None else args.rows,
    )
    if args.html:
        storage.write(normalize(args.html), render_comparison(result).encode())
    if args.json:
        print(json.dumps(result.model_dump(mode="json")))
        return 0
    for line in lines_of(result.model_copy(update={"changed_rows": []}) if args.html else result):
        print(printable(line))
    if args.html:
        print(f"\nWrote {normalize(args.html)}")
    return 0
