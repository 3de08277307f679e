"""How a model's chats are written, as far as an upgrade can change it.

A Jinja template needs no sample: it is among the model's files, and so in the model's fingerprint.
"""

import logging
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from airflow_provider_rayllm.checkpoint.envelope import digest
from airflow_provider_rayllm.engines.models.config import ModelConfig
from airflow_provider_rayllm.engines.models.fetch import cache_folder, without_weights
from airflow_provider_rayllm.engines.models.identity import ModelIdentity
from airflow_provider_rayllm.engines.protocol import EngineSetup, Request
from airflow_provider_rayllm.engines.vllm.install import version
from airflow_provider_rayllm.errors import RayLLMError, describe
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.planner.fingerprint import (
    AT_THE_ANSWER,
    CHAT_FORMAT,
    NEWER_CHAT_FORMAT,
    NO_GENERATION_PROMPT,
)
from airflow_provider_rayllm.spec.access import Access
from airflow_provider_rayllm.spec.prompts import RawPromptConfig
from airflow_provider_rayllm.spec.step import Step
from airflow_provider_rayllm.tasks import task_of
from airflow_provider_rayllm.tasks.prompt import PromptBuilder
from airflow_provider_rayllm.tasks.renderer import Renderer, TransformersRenderer
from airflow_provider_rayllm.tasks.tokenize import PromptTokenizer

log = logging.getLogger(__name__)

OWN_FORMATS = re.compile("Deepseek(V32|V4)|Ergo|HYV4VL|Inkling|KimiK3|Qwen4Moe|UnlimitedOCR")
"""By architecture. Mistral's goes by the model's files."""
_OF_A_TOKENIZER = re.compile("tokenizer|tekken|vocab")
_ASKS_FOR_THINKING = {"thinking", "enable_thinking", "reasoning_effort"}
# Stored fingerprints depend on these.
_CHAT = (("system", "S"), ("user", "U"), ("assistant", "A"), ("user", "Q"))


def chat_format(spec: Step, identity: ModelIdentity, access: Access) -> dict[str, Any]:
    """What to add to the settings that change answers."""
    config = spec.prompt_config
    if isinstance(config, RawPromptConfig):
        return {}
    if task_of(spec).pooling:
        if not config or "add_generation_prompt" in config.chat_template_kwargs:
            return {}
        return (
            {NO_GENERATION_PROMPT: True}
            if config.chat_template or _has_template(spec, identity, access)
            else {}
        )
    if config and config.chat_template:
        return {}
    warm_up = PromptBuilder(spec).warm_up()
    if not (warm_up.messages or warm_up.chat_if_possible) or not _has_own_format(spec, identity, access):
        return {}
    try:
        text = _sample_chat(EngineSetup(spec, access, revision=identity.revision), identity, warm_up)
    except Exception as error:  # a head node need not have vLLM
        log.warning(
            "The job's driver cannot tell whether this vLLM writes the model's chats as the one that made "
            "stored answers did. Install vLLM on the head node too. %s",
            describe(error),
        )
        return {}
    return {CHAT_FORMAT: text} | ({NEWER_CHAT_FORMAT: True} if _is_newer(text, warm_up) else {})


def label_marks(spec: Step, identity: ModelIdentity, access: Access) -> dict[str, Any]:
    """Release 7d99990 read each label, encoded alone, right after the prompt. Mostly that is still so."""
    has_a_tokenizer = "tokenizer" in spec.vllm_kwargs or any(map(_OF_A_TOKENIZER.match, identity.files))
    if not (spec.labels and has_a_tokenizer) or task_of(spec).pooling:
        return {}
    # Only a space at its start matters of a label, so other labels find the same sample.
    labels = sorted({f"{' ' * label[0].isspace()}{word}" for label in spec.labels for word in ("Yes", "No")})
    spec, builder = spec.model_copy(update={"labels": labels}), PromptBuilder(spec)
    setup, warm_up = EngineSetup(spec, access, revision=identity.revision), builder.warm_up()

    def sample(model: str) -> str:
        renderer = renderer_for(spec, identity, access)(setup, model, bool(warm_up.chat_template))
        return str(PromptTokenizer(renderer, spec, spec.model).reads_labels_plainly())

    asked = [labels, spec.prompt_config and spec.prompt_config.model_dump(), builder.words[-1]]
    try:
        is_as_before = _kept_sample(setup, identity, asked, sample) == str(True)
    except Exception:  # a head node need not have transformers, and a worker tells what else is wrong
        is_as_before = False
    return {} if is_as_before else {AT_THE_ANSWER: True}


def renderer_for(spec: Step, identity: ModelIdentity, access: Access) -> type[Renderer]:
    """For the driver, which loads vLLM only if it must."""
    needs_vllm = not spec.has_own_chat_template and _has_own_format(spec, identity, access)
    return Renderer if needs_vllm else TransformersRenderer


def _is_newer(text: str, warm_up: Request) -> bool:
    """Since 0.26, DeepSeek V4 has come to think unasked, and to be told another effort."""
    is_asked = _ASKS_FOR_THINKING & {*(warm_up.chat_template_kwargs or ())}
    has_changed = "Reasoning Effort:" in text or (text.endswith("<think>") and not is_asked)
    return has_changed and not (version() or "").startswith("0.26.")


def _has_template(spec: Step, identity: ModelIdentity, access: Access) -> bool:
    in_the_tokenizer = ModelConfig(spec, identity, access).file("tokenizer_config.json").get("chat_template")
    return bool(in_the_tokenizer) or any(name.startswith("chat_template.") for name in identity.files)


def _has_own_format(spec: Step, identity: ModelIdentity, access: Access) -> bool:
    if (mode := spec.vllm_kwargs.get("tokenizer_mode", "auto")) != "auto":
        return mode not in ("hf", "slow")
    architectures = ModelConfig(spec, identity, access).values.get("architectures") or ()
    return identity.has_own_format or any(map(OWN_FORMATS.match, architectures))


def _sample_chat(setup: EngineSetup, identity: ModelIdentity, warm_up: Request) -> str:
    def sample(model: str) -> str:
        renderer = Renderer(setup, model, has_own_template=False)
        chat = renderer.chat([{"role": role, "content": text} for role, text in _CHAT], warm_up)
        return chat if isinstance(chat, str) else renderer.tokenizer.decode(chat, skip_special_tokens=False)

    return _kept_sample(setup, identity, warm_up.chat_template_kwargs, sample)


def _kept_sample(
    setup: EngineSetup, identity: ModelIdentity, asked: Any, sample: Callable[[str], str]
) -> str:
    """Kept on this node's disk, since importing vLLM takes longer than a warm engine's whole start."""
    key = digest([version(), identity.fingerprint, setup.settings.vllm_kwargs, asked])
    file, storage = str(cache_folder().with_name("chats") / key), Storage()
    with suppress(RayLLMError):
        if found := storage.read(file):
            return found[0].decode()
    with without_weights(setup.settings.model, setup.access) as model:
        text = sample(model)
    with suppress(RayLLMError):
        storage.write(file, text.encode())
    return text
