"""Which settings change answers. The others can change between tries without losing work."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from airflow_provider_rayllm.checkpoint.envelope import digest
from airflow_provider_rayllm.spec import runtime_env
from airflow_provider_rayllm.spec.base import Effect, Settings
from airflow_provider_rayllm.spec.job import Job
from airflow_provider_rayllm.spec.step import Step
from airflow_provider_rayllm.spec.template import Template, root_of

# Lists of vLLM's harmless arguments, so that one we have never heard of counts as a change.
# Stored fingerprints leave out exactly these, so add to the second list only.
_NEVER_STORED = frozenset(
    """
    async_scheduling attention_backend block_size compilation_config cpu_offload_gb cudagraph_capture_sizes
    disable_custom_all_reduce disable_log_stats download_dir enable_chunked_prefill enable_expert_parallel
    enable_log_requests enable_prefix_caching enforce_eager fully_sharded_loras gpu_memory_utilization
    kv_cache_memory_bytes limit_mm_per_prompt long_prefill_token_threshold max_cpu_loras
    max_cudagraph_capture_size max_logprobs max_lora_rank max_loras max_num_batched_tokens max_num_seqs
    max_parallel_loading_workers mm_processor_cache_gb num_gpu_blocks_override optimization_level
    pipeline_parallel_size scheduling_policy stream_interval swap_space tensor_parallel_size
    trust_remote_code use_tqdm_on_load
    """.split()  # noqa: SIM905
)
_NEVER_COMPARED = frozenset(
    f"vllm_kwargs.{name}"
    for name in """
    aggregate_engine_logging all2all_backend all2all_timeout_seconds async_scheduling_depth
    cache_aware_admission_threshold cache_aware_admission_window collect_detailed_traces
    cp_kv_cache_interleave_size cpu_distributed_timeout_seconds cpu_offload_params cudagraph_metrics
    custom_histogram_buckets data_parallel_coordinator_startup_timeout_seconds dbo_decode_token_threshold
    dbo_prefill_token_threshold dbo_schedule dcp_comm_backend dcp_kv_cache_interleave_size dcp_q_replicate
    decode_context_parallel_size device_ids disable_cascade_attn disable_chunked_mm_input
    disable_hybrid_kv_cache_manager disable_nccl_for_dp_synchronization distributed_timeout_seconds
    dp_sync_interval ec_events_config enable_batch_sharded_sampling enable_cumem_allocator enable_dbo
    enable_ep_weight_filter enable_eplb enable_extensible_kv_cache enable_flashinfer_autotune enable_hc_sp
    enable_layerwise_nvtx_tracing enable_logging_iteration_details enable_mamba_shared_prefix_checkpoint
    enable_mfu_metrics enable_mm_processor_stats enable_nccl_comm_suspend enable_prefill_hold
    enable_shm_tensor_arena enable_sleep_mode encoder_cache_size eplb_config expert_placement_strategy
    fail_on_environ_validation gdn_prefill_backend jit_monitor_mode jit_monitor_verbose kda_decode_backend
    kda_prefill_backend kv_cache_metrics kv_cache_metrics_sample kv_events_config kv_offloading_backend
    kv_offloading_size log_config_file log_level logging_config long_prefill_token_threshold_adaptive
    lora_split_k_reduction mamba_backend mamba_block_size mamba_prefill_backend master_addr master_port
    max_async_kv_loads_per_step max_expert_lora_rank max_long_partial_prefills max_lora_cls_labels
    max_num_active_seqs max_num_inflight_kv_loads max_num_partial_prefills max_num_queued_reqs
    max_num_queued_tokens max_num_scheduled_tokens mm_encoder_attn_backend mm_encoder_tp_mode
    mm_hasher_algorithm mm_ipc_gpu_memory_gb mm_processor_cache_type mm_shm_cache_buffer_name
    mm_shm_cache_max_object_size_mb mm_tensor_ipc numa_bind numa_bind_cpus numa_bind_nodes offload_backend
    offload_group_size offload_num_in_group offload_params offload_prefetch_step otlp_traces_endpoint
    per_request_spec_decode_metrics performance_mode pp_microbatch_min_tokens prefill_context_parallel_size
    prefill_hold_max_wait prefill_hold_ttft_weight prefill_schedule_interval prefix_cache_retention_interval
    prefix_caching_hash_algo prefix_match_unit profiler_config pt_load_map_location ray_workers_use_nsight
    release_weight_page_cache renderer_num_workers safetensors_load_strategy safetensors_prefetch_block_size
    safetensors_prefetch_num_threads scheduler_reserve_full_isl served_model_name
    show_hidden_metrics_for_version shuffle_safetensors_files shutdown_timeout skip_mm_profiling
    sleep_mode_backend sleep_mode_offload_cudagraph sleep_preserve_parameter_names sparse_indexer_topk_backend
    specialize_active_lora ubatch_size watchdog_config watermark
    """.split()  # noqa: SIM905
)
CHAT_FORMAT = "the chat format (as vLLM writes it)"
NEWER_CHAT_FORMAT = "a chat format that vLLM changed after 0.26"
"""It decides only for an output that has no `CHAT_FORMAT`, which may be of that version."""
CONTENT_OF = "the content of "
"""Starts the marks of `named_files`, which older outputs lack."""
NO_GENERATION_PROMPT = "add_generation_prompt=False (the default for embeddings and heads)"
_ITEMS = "an item such as {name[0]} in the prompt is no longer text"
_TEMPLATE_ARGUMENTS = "prompt_config.chat_template_kwargs"
_RENAMED_BY_VLLM = {("vllm_kwargs.quantization", '"fp8_per_tensor"'): '"fp8"'}
_TEXTS = ("template", "prompt_config.template", "prompt_config.system_prompt", "prompt_config.prefix")
_STRUCTURE = "sampling_params.structured_outputs"
_FIELD_ORDER = f"{_STRUCTURE} (the order of the schema's fields)"


def answer_settings(spec: Step, model: str, adapters: Mapping[str, str]) -> dict[str, Any]:
    """One flat mapping. ``model`` and ``adapters`` are fingerprints of content, so a move changes nothing.

    Defaults are left out, so a release that adds a setting keeps every stored fingerprint.
    """
    settings: dict[str, Any] = dict(_changed_answer_fields(spec), model=model)
    ignored = _NEVER_STORED | {"revision"}  # the model's fingerprint holds the resolved one
    if not spec.context_shapes_answers:
        ignored |= {"max_model_len"}
    arguments = settings.pop("vllm_kwargs", {})
    settings |= {f"vllm_kwargs.{name}": value for name, value in arguments.items() if name not in ignored}
    for file, code in settings.pop("row_function.digests", {}).items():
        settings[f"row_function (the code of {file})"] = code
    for name, value in runtime_env.digests(settings.pop("runtime_env", {})).items():
        settings[f"runtime_env.{name} (as a hash)"] = value
    texts = spec.prompt_texts.items()
    if any(Template(text).fills_items(spec.template_vars, name == "template") for name, text in texts):
        settings[_ITEMS] = True
    # Stored fingerprints hold the following even at their defaults.
    if spec.prompt_config:
        settings["prompt_config.type"] = spec.prompt_config.type
    if lora := spec.lora_config:
        settings.pop("lora_config.path", None)  # it is among the adapters
        fields = {"column": lora.column, "root": lora.root, "adapters": dict(adapters)}
        settings |= {f"lora_config.{name}": value for name, value in fields.items()}
    stored: dict[str, Any] = json.loads(json.dumps(settings))  # as it will be read back
    return stored


def layout_settings(job: Job) -> dict[str, Any]:
    """What a job's source and sink add to its step's."""
    return dict(_changed_answer_fields(job.source), output_format=job.sink.output_format)


def _changed_answer_fields(settings: Settings, group: str = "") -> Iterator[tuple[str, Any]]:
    changed = settings.changed_fields()
    for name in settings.fields_with(Effect.CHANGES_ANSWERS):
        if isinstance(value := getattr(settings, name), Settings) and not group:
            yield from _changed_answer_fields(value, f"{name}.")
        elif name in changed:
            yield group + name, changed[name]


def differences(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    """Decides where both are at hand: a fingerprint misses a schema's order, and holds harmless arguments."""
    stored, wanted = (_with_field_order(_in_effect(one)) for one in (stored, wanted))
    names = {*stored, *wanted} - _NEVER_COMPARED
    names -= {name for name in {*stored} ^ {*wanted} if name.startswith(CONTENT_OF)}
    if not (CHAT_FORMAT in stored and CHAT_FORMAT in wanted):  # it is not always known
        names.discard(CHAT_FORMAT)
    if CHAT_FORMAT in stored or CHAT_FORMAT not in wanted:
        names.discard(NEWER_CHAT_FORMAT)
    if _canonical(stored, _STRUCTURE) != _canonical(wanted, _STRUCTURE):
        names.remove(_FIELD_ORDER)  # it would say the same again
    return [
        f"{name}: was {_show(stored, name)}, is now {_show(wanted, name)}"
        for name in sorted(names)
        if _canonical(stored, name) != _canonical(wanted, name)
    ]


def settings_to_store(stored: dict[str, Any] | None, wanted: dict[str, Any]) -> dict[str, Any]:
    """Settings that keep the fingerprint of ``stored`` exactly if they give the same answers."""
    if stored is None:
        return wanted
    if not differences(stored, wanted):
        return stored
    return _with_field_order(wanted) if digest(stored) == digest(wanted) else wanted


def _in_effect(settings: Mapping[str, Any]) -> Mapping[str, Any]:
    """Only a row function's requests depend on ``runtime_env``, or on variables that no text names."""
    if any(name.startswith("row_function") for name in settings):
        return settings
    used = {root_of(name) for text in _TEXTS for name in Template(settings.get(text) or "").names}
    variables = {name: value for name, value in settings.get("template_vars", {}).items() if name in used}
    variables |= {name: str(one) for name, one in variables.items() if isinstance(one, int | float)}
    others = {
        name: one for name, one in settings.items() if not name.startswith(("runtime_env", "template_vars"))
    }
    return others | ({"template_vars": variables} if variables else {})


def _with_field_order(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {**settings, _FIELD_ORDER: list(_fields_of(settings.get(_STRUCTURE)))}


def _fields_of(schema: Any) -> Iterator[str]:
    """The model writes an object's fields in the order of ``properties``. No other order matters."""
    if isinstance(schema, list):
        for item in schema:
            yield from _fields_of(item)
    elif isinstance(schema, dict):
        for keyword, value in sorted(schema.items()):
            if keyword == "properties" and isinstance(value, dict):
                yield from value
                value = list(value.values())
            yield from _fields_of(value)


def changed_adapters(stored: Mapping[str, str], present: Mapping[str, str]) -> list[str]:
    return [
        f"the adapter {name!r} has other content"
        for name in stored
        if present.get(name, stored[name]) != stored[name]
    ]


def _canonical(settings: Mapping[str, Any], name: str) -> str | None:
    if name not in settings:
        return None
    value = settings[name]
    if name == _TEMPLATE_ARGUMENTS and value.get("add_generation_prompt"):
        # Without `NO_GENERATION_PROMPT`, that is the default.
        value = {key: value[key] for key in value if key != "add_generation_prompt"}
        if not value:
            return None
    text = json.dumps(value, sort_keys=True)
    return _RENAMED_BY_VLLM.get((name, text), text)


def _show(settings: Mapping[str, Any], name: str) -> str:
    text = repr(settings[name]) if name in settings else "the default"
    return text if len(text) <= 120 else f"{text[:70]} ... {text[-40:]}"
