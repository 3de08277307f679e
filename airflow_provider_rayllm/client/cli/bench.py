"""``rayllm bench``: measure this product beside vLLM and other peers."""

from __future__ import annotations

import argparse
import sys
import time
from dataclasses import fields
from pathlib import Path
from typing import Any

from airflow_provider_rayllm.client.bench.workloads import WORKLOADS
from airflow_provider_rayllm.client.cli.options import access_from_environment, given, read_yaml
from airflow_provider_rayllm.errors import ConfigError

_ENGINE_SIZES = {"--tp": "tensor_parallel_size", "--pp": "pipeline_parallel_size"}
_EXECUTOR = "distributed_executor_backend"


def add_parser(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "bench",
        help="measure this product beside vLLM and other peers",
        description="Run the same prompts through several systems on this machine, one after another.",
    )
    work = parser.add_argument_group("the work")
    work.add_argument(
        "workload",
        nargs="?",
        default="chat",
        help=f"one of {', '.join(WORKLOADS)}; by default chat",
    )
    work.add_argument("--input", metavar="PATH", help="take the prompts from your own files")
    work.add_argument("--input-column", metavar="NAME", help="left out, --input holds ShareGPT conversations")
    work.add_argument("--prompts", type=_positive, metavar="N", help="how many rows")
    work.add_argument("--max-tokens", type=_positive, metavar="N", help="the length of the longest answer")
    work.add_argument("--seed", type=int, default=0, metavar="N", help="for the random prompts")
    work.add_argument("--model", help="a real model, in place of the workload's one with random weights")
    work.add_argument("--shape", help="other layers for the random weights: opt-1.3b, llama-3.1-8b or tiny")
    work.add_argument("--tokenizer", help="a folder or hub name; by default that of --model, or SmolLM2's")

    systems = parser.add_argument_group("the systems")
    systems.add_argument(
        "--leg",
        action="append",
        dest="legs",
        metavar="LEG",
        help="one run, repeatable: rayllm, vllm, vllm-sorted, vllm-tuned, sentence-transformers, "
        "sentence-transformers-tuned, ray-data, ray-data-tuned, endpoint, or a name "
        "with settings, such as 'two={num_workers: 2}' or 'eager={system: vllm, vllm_kwargs: {...}}'",
    )
    systems.add_argument("--config", metavar="FILE", help="YAML with job settings for this product's legs")
    systems.add_argument("--vllm-kwargs", metavar="YAML", help="engine arguments for every leg")
    systems.add_argument("--num-workers", type=_positive, metavar="N", help="bare vLLM always has one")
    for flag, setting in _ENGINE_SIZES.items():
        systems.add_argument(flag, dest=setting, type=_positive, metavar="N", help=setting)
    systems.add_argument("--executor", dest=_EXECUTOR, choices=["mp", "ray"], help=_EXECUTOR)
    systems.add_argument(
        "--batch-size", type=_positive, metavar="N", help="for Ray Data LLM and sentence-transformers"
    )
    systems.add_argument(
        "--endpoint", metavar="URL", help="an OpenAI-compatible server, for the endpoint leg"
    )

    parser.add_argument("--timeout", type=_positive, default=1800, metavar="SECONDS", help="for each leg")
    parser.add_argument("--results", metavar="FOLDER", help="for results.json and each leg's log")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.set_defaults(handler=_bench)


def _bench(args: argparse.Namespace) -> int:
    from airflow_provider_rayllm.client.bench.plan import BenchOptions
    from airflow_provider_rayllm.client.bench.runner import run_benchmark
    from airflow_provider_rayllm.io.storage.router import Storage

    options = BenchOptions(
        **given(args, *(field.name for field in fields(BenchOptions))),
        input_path=args.input,
        shared_settings=_shared_settings(args),
        product_settings=read_yaml(args.config) if args.config else {},
    )
    folder = Path(args.results or time.strftime("rayllm-bench/%Y%m%d-%H%M%S")).expanduser().absolute()
    storage = Storage(access_from_environment())
    results = run_benchmark(options, folder, args.timeout, storage, lambda line: print(line, file=sys.stderr))
    print(results.model_dump_json(indent=2) if args.json else results.to_table())
    return 1 if results.problems else 0


def _shared_settings(args: argparse.Namespace) -> dict[str, Any]:
    import yaml

    from airflow_provider_rayllm.client.yaml_text import load_yaml

    try:
        arguments = load_yaml(args.vllm_kwargs or "{}")
    except yaml.YAMLError:
        arguments = None
    if not isinstance(arguments, dict):
        raise ConfigError("Write --vllm-kwargs as a mapping, such as '{max_num_seqs: 256}'.")
    sizes = given(args, *_ENGINE_SIZES.values())
    return {"vllm_kwargs": arguments | sizes, **given(args, "num_workers", _EXECUTOR)}


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("expected a whole number of at least 1")
    return int(text)
