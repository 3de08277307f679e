"""Turns what the user asked for into files of prompts and the legs that run over it."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from airflow_provider_rayllm.client.bench import user_prompts
from airflow_provider_rayllm.client.bench.legs import Leg, is_peer, make_leg, merge, parse_leg
from airflow_provider_rayllm.client.bench.models import BenchTokenizer, model_folder
from airflow_provider_rayllm.client.bench.workloads import WORKLOADS, Prompt, Workload, random_text
from airflow_provider_rayllm.engines.vllm.arguments import graph_sizes
from airflow_provider_rayllm.engines.vllm.install import is_newest
from airflow_provider_rayllm.errors import ConfigError, did_you_mean
from airflow_provider_rayllm.io.storage.router import Storage

DEFAULT_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Spelled out, because LLM.chat ignores a model's own defaults and this product follows them.
_SAMPLING = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "ignore_eos": True,
}


@dataclass(frozen=True)
class BenchOptions:
    workload: str = "chat"
    """A name, or with ``input_path`` the workload whose model and answer length the file gets."""
    input_path: str | None = None
    input_column: str | None = None
    """Left out, the file holds ShareGPT conversations."""
    model: str | None = None
    shape: str | None = None
    tokenizer: str | None = None
    prompts: int | None = None
    max_tokens: int | None = None
    seed: int = 0
    legs: list[str] = field(default_factory=list)
    batch_size: int | None = None
    endpoint: str | None = None
    shared_settings: dict[str, Any] = field(default_factory=dict)
    product_settings: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Plan:
    title: str
    rows: int
    generated_tokens: int | None
    """Unless the model decides when an answer ends."""
    legs: list[Leg]


def make_plan(options: BenchOptions, scratch: Path, storage: Storage) -> Plan:
    """Write the prompts below ``scratch``. A wrong setting of any leg is refused before the first runs."""
    if options.workload not in WORKLOADS:
        hint = did_you_mean(options.workload, WORKLOADS)
        raise ConfigError(f"Unknown workload {options.workload!r}. {hint}")
    if options.model and options.shape:
        raise ConfigError("Give --model (real weights) or --shape (random weights), not both.")
    if options.input_column and not options.input_path:
        raise ConfigError("--input-column names a column of --input. Give that too.")
    workload = WORKLOADS[options.workload]
    if options.shape and not workload.shape:
        raise ConfigError(f"{options.workload} runs on real weights. Give --model in place of --shape.")
    if options.max_tokens and not workload.max_tokens:
        raise ConfigError(f"{options.workload} generates no text. Remove --max-tokens.")
    default_legs = ["endpoint"] if options.endpoint else workload.legs
    wanted = [parse_leg(text) for text in options.legs or default_legs]
    names = [name for name, _, _ in wanted]
    if len(set(names)) < len(names):
        raise ConfigError("Two legs have one name. Name a repeat like this: 'again={system: vllm}'.")
    if not options.model and any(system == "endpoint" for _, system, _ in wanted):
        raise ConfigError("An endpoint needs --model, the name that it serves.")

    model = options.model or workload.model
    # An endpoint's name for its model need not be one that the hub knows.
    tokenizer = BenchTokenizer(
        options.tokenizer or (None if options.endpoint else model) or DEFAULT_TOKENIZER
    )
    prompts = _prompts(options, workload, tokenizer, storage)
    columns: dict[str, Any] = {"prompt": [prompt.content for prompt in prompts]}
    work: dict[str, Any] = {
        "model": model or str(model_folder(options.shape or workload.shape or "", tokenizer, storage)),
        "input_path": str(scratch / "prompts"),
        "input_column": "prompt",
        "vllm_kwargs": workload.vllm_kwargs | ({} if model else {"load_format": "dummy"}),
        **workload.settings,
    }
    if work.get("task") == "classify":  # after random words no label is likely, which makes an error row
        work["max_failed_rows"] = 1.0
    if workload.instruction_words:
        instructions = random_text(Random(options.seed + 1), _words(tokenizer), workload.instruction_words)
        work["prompt_config"] = {"system_prompt": instructions}
    generated_tokens = None
    if workload.max_tokens:
        limit = options.max_tokens or max(prompt.max_tokens or workload.max_tokens for prompt in prompts)
        lengths = [min(prompt.max_tokens or limit, limit) for prompt in prompts]
        work["sampling_params"] = _SAMPLING | workload.sampling_params | {"max_tokens": max(lengths)}
        generated_tokens = sum(lengths) if work["sampling_params"]["ignore_eos"] else None
        if len(set(lengths)) > 1:
            work["sampling_column"] = "sampling"
            columns["sampling"] = [{"max_tokens": length} for length in lengths]
    _write_files(pa.table(columns), scratch / "prompts", workload.files)

    for_the_shape = {} if options.model or options.shape else workload.tuned_kwargs
    tuned_kwargs = (
        {"compilation_config": graph_sizes(for_the_shape.get("max_num_seqs", 1024))} if is_newest() else {}
    )
    tuned_kwargs |= for_the_shape
    legs = []
    for name, system, own in wanted:
        by_system = {"batch_size": options.batch_size} if is_peer(system) else options.product_settings
        server = {"endpoint": {"url": options.endpoint}} if system == "endpoint" and options.endpoint else {}
        output = {"output_path": str(scratch / "output" / name)}
        tuned = {"vllm_kwargs": tuned_kwargs} if system == "vllm-tuned" else {}
        settings = merge(by_system, server, tuned, options.shared_settings, own)
        legs.append(make_leg(name, system, work | output, settings))
    return Plan(options.input_path or options.workload, len(prompts), generated_tokens, legs)


def _write_files(table: pa.Table, folder: Path, files: int) -> None:
    folder.mkdir(exist_ok=True)
    rows = math.ceil(len(table) / files)
    for number, first in enumerate(range(0, len(table), rows)):
        pq.write_table(table.slice(first, rows), folder / f"{number}.parquet")


def _prompts(
    options: BenchOptions, workload: Workload, tokenizer: BenchTokenizer, storage: Storage
) -> list[Prompt]:
    path, column = options.input_path, options.input_column
    if path is not None and column is not None:
        return user_prompts.read_column(path, column, storage, options.prompts)
    if path is not None:
        return user_prompts.read_sharegpt(path, storage, options.prompts, tokenizer.count_tokens)
    return workload.make_prompts(Random(options.seed), _words(tokenizer), options.prompts or workload.rows)


def _words(tokenizer: BenchTokenizer) -> list[str]:
    if words := tokenizer.one_token_words():
        return words
    raise ConfigError("The tokenizer has no whole words to make prompts of. Give another --tokenizer.")
