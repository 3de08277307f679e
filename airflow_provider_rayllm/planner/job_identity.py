"""Tells whether two runs on a table are tries of one job. Plans store it, so it must stay as it is."""

from typing import Any

from airflow_provider_rayllm.checkpoint.envelope import digest
from airflow_provider_rayllm.spec.base import Effect
from airflow_provider_rayllm.spec.job import Job, JobSpec
from airflow_provider_rayllm.spec.selection import Selection
from airflow_provider_rayllm.spec.step import Step

# Some of vllm_kwargs only size the engine.
_OF_ONE_JOB = {
    *JobSpec.fields_with(Effect.CHANGES_ANSWERS),
    *Selection.model_fields,
    *("input_path", "partitions", "when"),
} - {"vllm_kwargs", "proxy"}

# Release 7d99990 hashed these even at their defaults. Add none: any other counts only once it is changed.
_ALWAYS = {
    "": """filters input_column input_is_json input_options input_path keep_columns labels limit lora_config
        model output_column output_format partitions prompt_config query_column reasoning row_function sample
        sampling_column sampling_params task template template_vars tool_choice tool_parser tools
        truncate_prompts typed_output""",
    "input_options": "format encoding delimiter header_line columns escape version catalog",
    "lora_config": "path column adapters root max_lora_rank max_loras",
    "partitions": "start end key",
    "prompt_config": """type system_prompt template chat_template chat_template_kwargs prefix image_size
        image_column allowed_folders allowed_private_hosts max_images_per_row max_image_bytes
        max_image_pixels""",
    "row_function": "name digests returns",
    "sampling_params": """n temperature top_p top_k min_p repetition_penalty presence_penalty
        frequency_penalty seed max_tokens min_tokens stop stop_token_ids ignore_eos include_stop_str_in_output
        detokenize skip_special_tokens spaces_between_special_tokens logprobs prompt_logprobs
        logprob_token_ids logit_bias allowed_token_ids bad_words structured_outputs skip_reading_prefix_cache
        thinking_token_budget repetition_detection routed_experts_prompt_start extra_args dry_multiplier
        dry_base dry_allowed_length dry_sequence_breakers dry_penalty_last_n""",
    "structured_outputs": """json_schema regex choice grammar json_object structural_tag
        disable_any_whitespace disable_additional_properties whitespace_pattern""",
}


def identity_of(job: Job) -> str:
    stored, changed = job.stored(), job.source.changed_fields() | job.sink.changed_fields()

    def of(step: Step) -> dict[str, Any]:
        whole, sampling = stored.model_dump() | stored.of_step(step.output_column), step.sampling_params
        left_out = (*sampling.left_to_the_model, "max_tokens")
        whole["sampling_params"] |= {name: getattr(sampling, name) for name in left_out}
        counted = _counted(whole, changed | step.changed_fields())
        extra = {"extra_body": body} if (body := step.endpoint and step.endpoint.extra_body) else {}
        return {name: value for name, value in counted.items() if name in _OF_ONE_JOB} | extra

    return digest(*map(of, job.steps))


def _counted(whole: dict[str, Any], changed: dict[str, Any], group: str = "") -> dict[str, Any]:
    """Only what is stored, and so no code."""
    counted = {name: changed[name] for name in whole if name in changed}
    for name in whole.keys() & _ALWAYS[group].split():
        is_a_group = name in _ALWAYS and isinstance(whole[name], dict)
        counted[name] = _counted(whole[name], changed.get(name) or {}, name) if is_a_group else whole[name]
    return counted
