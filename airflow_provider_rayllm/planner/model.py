"""Resolves the model and the adapters of a spec, once for the whole job."""

import json
import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar
from urllib.parse import urlsplit

from airflow_provider_rayllm.engines.encoder.rule import encoder_for
from airflow_provider_rayllm.engines.models.adapters import inspect_adapters
from airflow_provider_rayllm.engines.models.config import ModelConfig
from airflow_provider_rayllm.engines.models.identity import ModelIdentity, identify
from airflow_provider_rayllm.engines.models.pooling import vector_size
from airflow_provider_rayllm.engines.models.sources import check_local_folders
from airflow_provider_rayllm.engines.protocol import VECTOR, EncoderModel, EngineNeeds, EngineSetup
from airflow_provider_rayllm.engines.vllm.install import check_arguments
from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.planner.chat_format import chat_format, label_marks
from airflow_provider_rayllm.planner.fingerprint import (
    CONTENT_OF,
    CUTS_THE_ROW,
    DEFAULT_PROMPT,
    UNPOOLED_PROMPT,
    answer_settings,
)
from airflow_provider_rayllm.planner.named_files import engine_marks, helper_marks
from airflow_provider_rayllm.spec.access import Access
from airflow_provider_rayllm.spec.columns import Column, about
from airflow_provider_rayllm.spec.engine import EngineSettings
from airflow_provider_rayllm.spec.pool import PoolSettings
from airflow_provider_rayllm.spec.prompts import MultimodalConfig
from airflow_provider_rayllm.spec.step import Step
from airflow_provider_rayllm.tasks import task_of
from airflow_provider_rayllm.tasks.model_prompt import default_prompt, unpooled_prompt
from airflow_provider_rayllm.tasks.prompt import PromptBuilder, check_prompt
from airflow_provider_rayllm.tasks.proxy.answers import embedding_step
from airflow_provider_rayllm.tasks.truncation import ends_in_the_row

log = logging.getLogger(__name__)

Spec = TypeVar("Spec", bound=Step)


@dataclass(frozen=True)
class ResolvedModel:
    step: Step
    """With the settings that the model decides, such as the labels of its head."""
    access: Access
    identity: ModelIdentity
    settings: dict[str, Any]
    """What changes answers."""
    adapters_under_root: dict[str, str]
    """Kept apart from the settings, since adding an adapter changes no answer."""
    max_lora_rank: int | None
    encoder: EncoderModel | None
    grammar_context_bytes: int | None
    encoder_of_the_proxy: "ResolvedModel | None" = None

    def vector_size(self) -> int | None:
        """Of an embedding, as far as it shows without an engine."""
        if self.step.endpoint or task_of(self.step).pooling != VECTOR:
            return None
        return vector_size(ModelConfig(self.step, self.identity, self.access))

    def engine_setup(
        self, pool: PoolSettings, gpus: float, executor: str | None, row_fields: Collection[str] = ()
    ) -> EngineSetup:
        spec, lora = self.step, self.step.lora_config
        needs = _needs(spec, row_fields)
        if lora:
            needs = replace(
                needs, max_loras=lora.max_loras if lora.column else 1, max_lora_rank=self.max_lora_rank
            )
        # A warm worker keeps its tokenizer for as long as the fingerprint holds.
        named = [mark for name, mark in self.settings.items() if name.startswith(f"{CONTENT_OF}vllm_kwargs")]
        return EngineSetup(
            settings=EngineSettings.part_of(spec),
            access=self.access,
            needs=needs,
            gpus=gpus,
            executor=executor,
            revision=self.identity.revision,
            weight_bytes=self.identity.weight_bytes,
            grammar_context_bytes=self.grammar_context_bytes,
            cpus=None if gpus else pool.cpus_per_worker,
            workers=1 if gpus else pool.max_workers,
            encoder=self.encoder,
            fingerprint=" ".join([self.identity.fingerprint, *named]),
            default_prompt=self.settings.get(DEFAULT_PROMPT, ""),
        )


def description_of(models: Sequence[ResolvedModel]) -> str:
    """What made the answers, as JSON."""
    each = {
        one.step.output_column: {
            "model": one.step.model,
            "revision": one.identity.revision,
            "settings": one.settings,
        }
        for one in models
    }
    return json.dumps({"output_columns": each} if isinstance(models[0].step, Column) else each.popitem()[1])


def _needs(spec: Step, row_fields: Collection[str] = ()) -> EngineNeeds:
    prompt = spec.prompt_config
    max_images = prompt.max_images_per_row if isinstance(prompt, MultimodalConfig) else 0
    needs = task_of(spec).needs(row_fields)
    may_shrink = needs.context_may_shrink and not spec.fills_the_context
    return replace(needs, max_images=max_images, context_may_shrink=may_shrink)


def fit_to_the_model(spec: Spec, identity: ModelIdentity, access: Access) -> tuple[Spec, EncoderModel | None]:
    """The spec with the settings that the model's files decide, and whether the encoder engine takes it."""
    config = ModelConfig(spec, identity, access)
    if config.reads_only_audio and not task_of(spec).hears:
        instead = "" if config.is_whisper else ", with a Whisper model"
        raise ConfigError(
            f"{spec.model} is a model for speech, and task={spec.task!r} would give it a file's name in "
            f"place of its sound. Set task='transcribe'{instead}."
        )
    spec = spec.model_copy(update=task_of(spec).settings_from(config))
    config = ModelConfig(spec, identity, access)
    encoder = None if spec.lora_config else encoder_for(config, _needs(spec))
    if prompt := unpooled_prompt(spec, config):
        if encoder is None:
            raise ConfigError(
                f"{spec.model} leaves its prompt, {prompt!r:.80}, out of the vector (include_prompt is "
                "false). Only the engine for small encoders can do that, and this job needs vLLM: see "
                "docs/workloads/embeddings.md. To pool the prompt too, set pooling_type in "
                "vllm_kwargs.pooler_config."
            )
        encoder = replace(encoder, unpooled_prompt=prompt)
    return spec, encoder


def _prompt_marks(spec: Step, model: ModelConfig, encoder: EncoderModel | None) -> dict[str, Any]:
    side = None if isinstance(spec.prompt_config, MultimodalConfig) else spec.truncate_prompts
    marks = {
        CUTS_THE_ROW: side and not ends_in_the_row(PromptBuilder(task_of(spec).step_of_calls).words, side),
        DEFAULT_PROMPT: default_prompt(spec, model),
        UNPOOLED_PROMPT: encoder and bool(encoder.unpooled_prompt),
    }
    return {name: mark for name, mark in marks.items() if mark}


def resolve_models(steps: Sequence[Step], job: EngineSettings, access: Access) -> list[ResolvedModel]:
    """The job has one key for an endpoint, which no other server must see."""
    servers = [step.endpoint and urlsplit(step.endpoint.url)[:2] for step in steps]
    owners = {urlsplit(job.endpoint.url)[:2]} if job.endpoint else set(filter(None, servers))
    if len(owners) > 1 and access.secrets.endpoint_api_key:
        raise ConfigError(
            "The columns name several servers, and the job has one key. Give the server that it is for as "
            "the job's endpoint. The others then get no key."
        )
    keyless = access.model_copy(
        update={"secrets": access.secrets.model_copy(update={"endpoint_api_key": None})}
    )
    models = []
    for step, server in zip(steps, servers, strict=True):
        with about(step):
            models.append(resolve_model(step, keyless if server and server not in owners else access))
    return models


def resolve_model(spec: Step, access: Access) -> ResolvedModel:
    """Raises `ConfigError` for whatever is wrong about the model that shows without loading it."""
    check_prompt(spec)
    needs, encoder = _needs(spec), None
    if spec.endpoint:
        from airflow_provider_rayllm.engines.endpoint.engine import check_supported

        check_supported(spec, needs)
        identity = ModelIdentity(fingerprint=spec.model, revision=None, weight_bytes=None)
    else:
        check_arguments(spec.vllm_kwargs)
        identity = identify(spec.model, access, spec.vllm_kwargs.get("revision"))
        check_local_folders(spec.model, spec.vllm_kwargs)
        spec, encoder = fit_to_the_model(spec, identity, access)
    adapters = inspect_adapters(spec.lora_config, access) if spec.lora_config else None
    settings = answer_settings(spec, identity.fingerprint, adapters.fingerprints if adapters else {})
    settings |= helper_marks(spec)
    if not spec.endpoint:
        settings |= chat_format(spec, identity, access) | engine_marks(spec, access)
        settings |= label_marks(spec, identity, access)
        settings |= _prompt_marks(spec, ModelConfig(spec, identity, access), encoder)
    has_grammars = spec.sampling_params.structured_outputs and not spec.endpoint
    if has_grammars and (spec.vllm_kwargs.get("speculative_config") or {}).get("method") == "ngram_gpu":
        log.warning(
            "The method 'ngram_gpu' is reported to cut structured answers short under load "
            "(vllm-project/vllm#49694). Use 'ngram'."
        )
    return ResolvedModel(
        step=spec,
        access=access,
        identity=identity,
        settings=settings,
        adapters_under_root=adapters.under_root if adapters else {},
        max_lora_rank=adapters.max_rank if adapters else None,
        encoder=encoder,
        grammar_context_bytes=ModelConfig(spec, identity, access).context_bytes if has_grammars else None,
        encoder_of_the_proxy=_resolve_the_proxy(spec, access) if spec.proxy else None,
    )


def _resolve_the_proxy(spec: Step, access: Access) -> ResolvedModel:
    try:
        return resolve_model(embedding_step(spec), access)
    except ConfigError as error:
        error.args = (f"proxy.model: {error}",)
        raise
