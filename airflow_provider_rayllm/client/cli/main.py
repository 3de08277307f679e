"""The entry point of the ``rayllm`` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from airflow_provider_rayllm import __version__
from airflow_provider_rayllm.errors import RayLLMError
from airflow_provider_rayllm.remedies import advice_line

# Each is a module with `add_parser`. Their handlers import what is heavy, so `--help` is quick.
COMMANDS = [
    "run",
    "preview",
    "status",
    "retry",
    "publish",
    "report",
    "compare",
    "engines",
    "bench",
]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="rayllm", description="vLLM batch inference on Ray.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in COMMANDS:
        import_module(f"{__package__}.{name}").add_parser(commands)
    args = parser.parse_args(arguments)
    try:
        return int(args.handler(args))
    except RayLLMError as error:
        print(f"rayllm: {error}{advice_line(error.code)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `rayllm preview | head`; Python would complain again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
