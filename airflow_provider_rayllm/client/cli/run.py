"""``rayllm run``: answer the rows of some files."""

from __future__ import annotations

import argparse

from airflow_provider_rayllm.client.cli.options import (
    add_cluster_flags,
    add_input_flags,
    given,
    load_settings,
    require,
)


def add_parser(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "run",
        help="answer the rows of some files",
        description="Answer the rows of some files. Run it again to do only what is missing.",
    )
    parser.add_argument("--model", help="a Hugging Face name, or a folder, local or in a bucket")
    add_input_flags(parser)
    parser.add_argument("--output", metavar="PATH", help="a folder, local or in a bucket")
    parser.add_argument("--output-column", metavar="NAME", help="by default, response")
    parser.add_argument("--max-tokens", type=int, metavar="N")
    parser.add_argument("--temperature", type=float, metavar="T")
    parser.add_argument("--num-workers", type=int, metavar="N", help="how many engines run at once")
    parser.add_argument(
        "--keep-warm", type=float, metavar="SECONDS", help="leave the engines on the cluster for the next job"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace output made with other settings")
    parser.add_argument(
        "--reuse-from",
        action="append",
        metavar="PATH",
        help="an earlier output to take answers from; may be repeated",
    )
    parser.add_argument(
        "--no-publish",
        dest="publish",
        action="store_false",
        default=None,
        help="hold the result back for `rayllm publish`",
    )
    parser.add_argument("--limit", type=int, metavar="N", help="a trial of the first N rows")
    parser.add_argument("--sample", type=float, metavar="SHARE", help="a trial of a share, such as 0.01")
    parser.add_argument(
        "--max-cost", type=float, metavar="AMOUNT", help="stop at this cost; it needs a price"
    )
    parser.add_argument("--config", metavar="FILE", help="YAML with any of the operator's job settings")
    add_cluster_flags(parser)
    parser.set_defaults(handler=_run)


def _run(args: argparse.Namespace) -> int:
    from airflow_provider_rayllm.client.cli.follow import run_and_report
    from airflow_provider_rayllm.spec.job import JobSpec

    settings = load_settings(args) | given(
        args, "reuse_from", "limit", "sample", "keep_warm", "max_cost", "publish"
    )
    require(settings, "model", "input_path", "output_path", "input_column")
    return run_and_report(JobSpec.parse(settings), args)
