"""``rayllm publish``: publish what a job has held back."""

from __future__ import annotations

import argparse
import os

from airflow_provider_rayllm.client.cli.options import access_from_environment


def add_parser(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "publish",
        help="publish what a job has held back",
        description="Publish the partitions that publish=False or a failed check has held back.",
    )
    parser.add_argument("output", metavar="OUTPUT", help="the output folder, local or in a bucket")
    parser.add_argument("--reason", metavar="TEXT", help="publish past a failed check, and record why")
    parser.add_argument(
        "--partition", action="append", metavar="NAME", help="only this partition; may be repeated"
    )
    parser.add_argument(
        "--expect",
        action="append",
        metavar="ID",
        help="refuse unless what is held still has this id of `rayllm status`; may be repeated",
    )
    parser.set_defaults(handler=_publish)


def _publish(args: argparse.Namespace) -> int:
    from airflow_provider_rayllm.client.publishing import Approval, publish_output, require_all_published
    from airflow_provider_rayllm.io.storage.paths import normalize
    from airflow_provider_rayllm.io.storage.router import Storage

    names = args.partition and [name.strip("/") for name in args.partition]
    user = os.environ.get("USER") or f"user {os.getuid()}"  # in a container it may have no name
    approval = Approval(user, (args.reason or "").strip() or None, names, args.expect)
    storage, output = Storage(access_from_environment()), normalize(args.output)
    publish_output(storage, output, approval, print)
    if not names:
        require_all_published(storage, output)
    return 0
