"""``rayllm retry``: run the failed shards of an output again."""

from __future__ import annotations

import argparse
import sys

from airflow_provider_rayllm.client.cli.options import (
    access_from_environment,
    add_cluster_flags,
    given,
    read_yaml,
)


def add_parser(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "retry",
        help="run the failed shards of an output again",
        description="Run the failed shards of an output again, with the settings stored beside it.",
    )
    parser.add_argument("output", metavar="OUTPUT", help="the output folder, local or in a bucket")
    parser.add_argument(
        "--shard",
        action="append",
        dest="shards",
        metavar="NAME",
        help="only this shard or partition, as `rayllm status` names it; may be repeated",
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="take the input as it is now; only new requests are paid for"
    )
    parser.add_argument("--failed-rows", action="store_true", help="also redo the rows that have an error")
    parser.add_argument(
        "--truncated-rows", action="store_true", help="also redo the answers that were cut off"
    )
    parser.add_argument("--max-tokens", type=int, metavar="N", help="the limit for those answers")
    parser.add_argument(
        "--row-function", metavar="FILE:NAME", help="the job's, if Python cannot import it from here"
    )
    parser.add_argument("--num-workers", type=int, metavar="N")
    parser.add_argument("--gpus-per-worker", type=float, metavar="N")
    parser.add_argument("--accelerator-type", metavar="NAME")
    parser.add_argument("--max-cost", type=float, metavar="AMOUNT", help="stop this retry at this cost")
    parser.add_argument("--config", metavar="FILE", help="YAML with settings that change no answer")
    add_cluster_flags(parser, default_cluster="where the last run was")
    parser.set_defaults(handler=_retry)


def _retry(args: argparse.Namespace) -> int:
    from airflow_provider_rayllm.client.cli.follow import run_and_report
    from airflow_provider_rayllm.io.storage.router import Storage
    from airflow_provider_rayllm.spec.request import RetrySpec
    from airflow_provider_rayllm.status.partitions import read_origin

    overrides = read_yaml(args.config) if args.config else {}
    overrides |= given(args, "num_workers", "gpus_per_worker", "accelerator_type", "max_cost")
    settings = {"output_path": args.output, "shards": args.shards, "retry_failed_rows": args.failed_rows}
    settings |= {name: overrides.pop(name) for name in ("row_function", "runtime_env") if name in overrides}
    settings |= given(args, "overwrite", "truncated_rows", "max_tokens", "row_function")
    work = RetrySpec.parse({**settings, "overrides": overrides})
    origin = read_origin(Storage(access_from_environment()), work.output_path)
    work.find_the_function(origin)
    if not args.ray_address and (address := origin.get("ray_address")):
        print(f"Retrying on {address}, as the last run did. --ray-address names another.", file=sys.stderr)
        args.ray_address = address
    return run_and_report(work, args)
