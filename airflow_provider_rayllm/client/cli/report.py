"""``rayllm report``: write the page of a run as one file."""

from __future__ import annotations

import argparse
import math

from airflow_provider_rayllm.client.cli.options import access_from_environment
from airflow_provider_rayllm.errors import ConfigError


def add_parser(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "report",
        help="write the report of an output as one HTML file",
        description="Write the report of an output as one self-contained HTML file.",
    )
    parser.add_argument("output", metavar="OUTPUT", help="the output folder, local or in a bucket")
    parser.add_argument(
        "--html", required=True, metavar="FILE", help="where to write it, local or in a bucket"
    )
    parser.add_argument(
        "--gpu-hour-price", type=float, metavar="PRICE", help="for the cost; by default the job's own"
    )
    parser.set_defaults(handler=_report)


def _report(args: argparse.Namespace) -> int:
    from airflow_provider_rayllm.io.storage.paths import normalize
    from airflow_provider_rayllm.io.storage.router import Storage
    from airflow_provider_rayllm.status.report.page import render_report

    if args.gpu_hour_price is not None and not 0 < args.gpu_hour_price < math.inf:
        raise ConfigError("--gpu-hour-price must be a number above 0.")
    access, path = access_from_environment(), normalize(args.html)
    storage = Storage(access)
    page = render_report(
        storage, args.output, s3_endpoint=access.s3.endpoint_url, gpu_hour_price=args.gpu_hour_price
    )
    storage.write(path, page.encode())
    print(f"Wrote {path}")
    return 0
