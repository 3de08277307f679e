"""Specs of every kind.

`PYTHONPATH=RELEASE python tests/released/fingerprints.py fingerprints` prints what that release stores for
the newest settings. With `identities`, it prints those by which a table job knows its own tries.
"""

import json
import sys

from airflow_provider_rayllm.checkpoint.envelope import digest
from airflow_provider_rayllm.planner.fingerprint import answer_settings, layout_settings
from airflow_provider_rayllm.planner.job_identity import identity_of
from airflow_provider_rayllm.runtime.transform.spec import TransformSpec
from airflow_provider_rayllm.spec.job import JobSpec

SCHEMA = {"type": "object", "properties": {"why": {"type": "string"}, "label": {"enum": ["b", "a"]}}}
SAMPLING = [
    {"n": 2, "temperature": 0.7, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "seed": 3},
    {"max_tokens": None},
    {"max_tokens": 1024, "temperature": 0, "stop": "x", "logit_bias": {5: 1}, "bad_words": ["ü"]},
    {"logprobs": 0, "prompt_logprobs": 30, "extra_args": {"b": 1, "a": [2]}},
    {"dry_multiplier": 0.8, "dry_base": 2, "dry_sequence_breakers": []},
    {"structured_outputs": {"json": SCHEMA, "disable_any_whitespace": True}},
    {"structured_outputs": {"choice": ["b", "a"]}},
    {"structured_outputs": {"regex": "a+"}},
    {"structured_outputs": {"json_object": True}},
]
PROMPTS = [
    {},
    {"type": "raw"},
    {"type": "raw", "template": "Q: {input}"},
    {"system_prompt": "Be brief.", "chat_template": "{{ messages }}", "chat_template_kwargs": {"a": False}},
    {"prefix": "A manual.", "template": "{input} {other}"},
    {"type": "multimodal"},
    {"template": "{image}?", "image_size": [64, 32], "image_column": "photo"},
    {
        "allowed_folders": ["/a"],
        "allowed_private_hosts": ["h"],
        "max_images_per_row": 1,
        "max_image_bytes": 9,
    },
]
ARGUMENTS = [
    {"dtype": "half", "quantization": "fp8", "hf_overrides": {"b": 1, "a": None}, "seed": None},
    {"max_num_seqs": 8, "tensor_parallel_size": "2", "revision": "main", "num_workers": 2},
    {"max_model_len": 512},
    {"performance_mode": "throughput", "enable_sleep_mode": True},
]
ADAPTERS = [
    {"path": "/a", "max_lora_rank": 8},
    {"column": "c", "max_loras": 2},
    {"column": "c", "root": "/r"},
    {"path": "/a", "column": "c", "adapters": {"x": "/x"}},
]
SHARED = [
    {},
    {"task": "generate", "output_column": "response"},
    {"task": "embed", "output_column": "vector"},
    {"template": "{input}"},
    {"sampling_column": "s"},
    {"typed_output": True, "sampling_params": {"structured_outputs": {"json": SCHEMA}}},
    {"truncate_prompts": "left", "vllm_kwargs": {"max_model_len": 512}},
    {"sampling_params": {"max_tokens": None}, "vllm_kwargs": {"max_model_len": 512}},
    {"endpoint": {"url": "http://llm.test/v1", "max_retries": 1}, "checkpoint_config": {"path": "/c"}},
    {"num_workers": [1, 3], "gpus_per_worker": 0.5, "cpus_per_worker": 2, "accelerator_type": "H100"},
    {"resources_per_worker": {"x": 1}, "placement_group_config": {"strategy": "SPREAD"}},
    {"distributed_executor_backend": "mp", "tokenizer_config": {"size": 1}},
    {"timeouts": {"stall": 1}, "max_engine_restarts": 0},
    *({"sampling_params": one} for one in SAMPLING),
    *({"prompt_config": one} for one in PROMPTS),
    *({"vllm_kwargs": one} for one in ARGUMENTS),
    *({"lora_config": one} for one in ADAPTERS),
]
OF_A_JOB = [
    {"output_format": "jsonl"},
    {"output_format": "openai"},
    {"input_options": {"format": "csv", "encoding": "cp1252", "delimiter": ";", "header_line": 2}},
    {"partitions": ["dt=1"], "partition_order": "descending", "overwrite": True, "rows_per_shard": 5},
    {"max_failed_rows": 0.5, "max_shard_retries": 0, "gpu_hour_price": 2},
]
# Settings that came after the first release.
TOOL = {"type": "function", "function": {"name": "f", "parameters": SCHEMA}}
LATER_SHARED = [
    {"task": "classify"},
    {"task": "classify", "labels": ["b", "a"]},
    {"task": "score", "query_column": "query"},
    {"template": "{input} {tone}", "template_vars": {"tone": "brief"}},
    {"input_is_json": True},
    {"reasoning": True},
    {"reasoning": "qwen3", "sampling_params": {"thinking_token_budget": 8}},
    {"tools": [TOOL]},
    {"tools": [TOOL], "tool_choice": "required", "tool_parser": "hermes"},
    {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "f"}}},
    {"runtime_env": {"pip": ["a==1"], "env_vars": {"REGION": "eu", "MY_TOKEN": "t"}}},
    {"vllm_kwargs": {"quantization": "fp8", "kv_cache_dtype": "fp8"}},
]
LATER_OF_A_JOB = [
    {"filters": [["id", ">", 1]], "keep_columns": ["id"], "limit": 5, "sample": 0.5},
    {"reuse_from": "/old", "missing_input": "keep", "max_gpu_hours": 1, "keep_warm": 60},
    {"output_table": {"format": "delta", "path": "/t"}},
    {"input_options": {"format": "csv", "columns": ["q"], "escape": "\\"}},
    {"input_options": {"format": "text"}},
    {"input_options": {"format": "delta", "version": 7}},
    {"input_options": {"format": "iceberg", "catalog": "lake"}},
]
# Settings that came after 7d99990.
ENDPOINT = {"url": "http://llm.test/v1"}
TOPIC = {"task": "classify", "labels": ["b", "a"]}
COLUMNS = [
    {"a": {}},
    {"a": {"template": "A: {input}"}, "b": {"template": "B: {a}", "sampling_params": {"max_tokens": 9}}},
    {"topic": TOPIC, "reply": {"when": [["topic", "!=", "a"]]}},
    {"a": {"when": [[["id", ">", 1]], [["id", "in", [0]]]]}},
    {"a": {"output_schema": SCHEMA}, "vector": {"task": "embed", "model": "e", "input_column": "a.why"}},
    {"a": {"endpoint": ENDPOINT | {"extra_body": {"a": 1}}}, "b": {"vllm_kwargs": {"dtype": "half"}}},
]
NEWEST_SHARED = [
    {"system_prompt": "Be brief."},
    {"system_prompt": "Be brief.", "template": "Q: {input}"},
    {"template": "{input} {choices[1].text}"},
    {"output_schema": SCHEMA},
    {"output_schema": {"type": "array", "items": {"type": "string"}}},
    {"sampling_params": {"max_tokens": 1024}},
    {"sampling_params": {"presence_penalty": 0, "frequency_penalty": 0, "skip_special_tokens": True}},
    {"vllm_kwargs": {"quantization": "fp8_per_tensor"}},
    {"endpoint": ENDPOINT | {"extra_body": {"reasoning_effort": "low"}}},
    {"endpoint": ENDPOINT | {"token_prices": {"input": 1, "output": 2}}},
    {"endpoint": ENDPOINT, **TOPIC},
    {"task": "transcribe"},
    {"task": "transcribe", "language": "de"},
    {"task": "transcribe", "audio_config": {"allowed_folders": ["/a"], "max_audio_bytes": 9}},
    {"system_prompt": "Be brief.", "sampling_params": {"seed": 3}, "output_columns": COLUMNS[1]},
    *({"output_columns": one} for one in COLUMNS),
]
CHECKS = [
    {"type": "share", "where": [["response", "=", "a"]], "at_most": 0.2},
    {"type": "accuracy", "against": "label", "at_least": 0.9, "severity": "warn"},
    {"type": "drift", "against": "/old", "at_most": 0.1},
]
NEWEST_OF_A_JOB = [
    {"checks": CHECKS, "publish": False},
    {"missing_input": "drop", "keep_replaced_days": 0, "max_cost": 5, "gpu_hour_price": 2},
    {"output_table": {"format": "postgres", "table": "kb.chunks"}},
    {"proxy": {"model": "e"}, **TOPIC},
    {"proxy": {"model": "e", "agreement": 0.99}, **TOPIC},
    {"output_columns": {"topic": {"proxy": {"model": "e"}, **TOPIC}}},
    {"chunk": {}},
    {"chunk": {}, "vllm_kwargs": {"max_model_len": 512}},
    {"chunk": {"tokens": 240, "overlap": 40}, "vllm_kwargs": {"max_model_len": 512}},
    {"explode": True, "sampling_params": {"n": 2}},
    {"input_options": {"format": "csv", "null_values": ["NULL"]}},
    {"input_options": {"format": "documents", "encoding": "cp1252"}},
    {"input_options": {"format": "pages"}},
    {"input_options": {"format": "files"}},
]


def job_with(**settings):
    needed = {"model": "m", "input_column": "q", "input_path": "/in", "output_path": "/out"}
    return JobSpec.parse(needed | settings).as_job()


def all_fingerprints():
    return fingerprints(SHARED + LATER_SHARED + NEWEST_SHARED, OF_A_JOB + LATER_OF_A_JOB + NEWEST_OF_A_JOB)


def identities():
    return {json.dumps(case): identity_of(job_with(**case)) for case in NEWEST_SHARED + NEWEST_OF_A_JOB}


def fingerprints(shared=NEWEST_SHARED, of_a_job=NEWEST_OF_A_JOB):
    kinds = [
        (JobSpec, {"input_path": "/in", "output_path": "/out"}, shared + of_a_job),
        (TransformSpec, {}, [*shared, {"id_column": "id"}]),
    ]
    found = {}
    for kind, needed, cases in kinds:
        for case in cases:
            spec = kind.parse({"model": "m", "input_column": "q", **needed, **case})
            job = spec.as_job() if kind is JobSpec else None
            adapters = {"": "adapter"} if spec.lora_config else {}
            steps = job.steps if job else spec.steps if spec.output_columns else [spec]
            each = [answer_settings(step, "weights", adapters) for step in steps]
            settings = {"output_columns": each} if spec.output_columns else each[0]
            settings |= layout_settings(job) if job else {}
            found[f"{kind.__name__} {json.dumps(case)}"] = digest(settings)
    return found


if __name__ == "__main__":
    print(json.dumps({"fingerprints": fingerprints, "identities": identities}[sys.argv[1]](), indent=0))
