"""``rayllm preview``: how the input is understood and which prompts it gives, without Ray or an engine."""

from __future__ import annotations

import argparse

from airflow_provider_rayllm.client.cli.options import (
    access_from_environment,
    add_input_flags,
    load_settings,
    require,
)

_ROWS_FOR_PEOPLE = 5
_NO_MODEL = "(none)"


def add_parser(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "preview",
        help="show the rows and prompts of an input",
        description="Show how an input is read and which prompts it gives. Starts neither Ray nor an engine.",
    )
    add_input_flags(parser)
    parser.add_argument("--model", help="show the text after this model's chat template, and count tokens")
    parser.add_argument(
        "--limit",
        type=_count,
        metavar="N",
        help=f"rows to show; by default {_ROWS_FOR_PEOPLE}, or all with --json",
    )
    parser.add_argument("--config", metavar="FILE", help="the YAML file of rayllm run")
    parser.add_argument("--json", action="store_true", help="print one line of JSON for each row")
    parser.set_defaults(handler=_preview)


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError("expected a whole number, such as 10")
    return int(text)


def _preview(args: argparse.Namespace) -> int:
    from airflow_provider_rayllm.client.cli.preview_output import print_for_people, print_json
    from airflow_provider_rayllm.client.cli.preview_rows import Preview
    from airflow_provider_rayllm.client.cli.preview_tokens import load_counter
    from airflow_provider_rayllm.planner.model import resolve_model
    from airflow_provider_rayllm.planner.pieces.cutter import Cutter
    from airflow_provider_rayllm.spec.columns import about
    from airflow_provider_rayllm.spec.job import JobSpec

    settings = {name: value for name, value in load_settings(args).items() if value is not None}
    require(settings, "input_path", "input_column")
    spec = JobSpec.parse({"model": _NO_MODEL, "output_path": "unused", **settings})
    access = access_from_environment()
    limit = _ROWS_FOR_PEOPLE if args.limit is None and not args.json else args.limit
    previews: list[Preview] = []
    cutter = Cutter(
        spec.as_job(),
        lambda: [None if one.model == _NO_MODEL else resolve_model(one, access) for one in spec.steps],
    )
    for number, step in enumerate(spec.steps):
        # An endpoint's model name is the server's own, and may name no tokenizer.
        is_asked_for = bool(args.model) and step.model == spec.model
        counts_tokens = is_asked_for or (step.model != _NO_MODEL and step.endpoint is None)
        rows_needed = limit if args.json and not counts_tokens else None
        with about(step):
            first = previews[0] if previews else None
            preview = Preview(
                spec,
                access,
                number,
                first,
                has_output="output_path" in settings,
                rows_needed=rows_needed,
                rows_shown=limit,
                cutter=cutter,
            )
            if counts_tokens:
                preview.counter = load_counter(preview.spec, access, required=is_asked_for)
        previews.append(preview)
    for preview in previews:
        (print_json if args.json else print_for_people)(preview, limit)
    return 0
