"""A step's tokenizer away from its engine, for ``chunk`` and the preview. It needs no weights."""

import importlib.util

from airflow_provider_rayllm.engines.models.config import ModelConfig
from airflow_provider_rayllm.engines.models.fetch import without_weights
from airflow_provider_rayllm.engines.models.identity import ModelIdentity
from airflow_provider_rayllm.engines.protocol import EncoderModel, EngineSetup
from airflow_provider_rayllm.errors import ConfigError, RayLLMError, describe
from airflow_provider_rayllm.spec.access import Access
from airflow_provider_rayllm.spec.step import Step
from airflow_provider_rayllm.tasks import task_of
from airflow_provider_rayllm.tasks.model_prompt import default_prompt
from airflow_provider_rayllm.tasks.renderer import Renderer
from airflow_provider_rayllm.tasks.tokenize import PromptTokenizer


def require_transformers(why: str) -> None:
    """transformers does not bring jinja2, without which every chat template fails."""
    if not all(map(importlib.util.find_spec, ("transformers", "jinja2"))):
        raise ConfigError(f"{why} Run: pip install transformers jinja2")


def load_tokenizer(
    step: Step, identity: ModelIdentity, access: Access, encoder: EncoderModel | None, kind: type[Renderer]
) -> PromptTokenizer:
    setup = EngineSetup(step, access, task_of(step).needs(()), revision=identity.revision, encoder=encoder)
    with without_weights(step.model, access) as source:
        try:
            prompt = default_prompt(step, ModelConfig(step, identity, access))
            return PromptTokenizer(kind(setup, source, step.has_own_chat_template), step, step.model, prompt)
        except RayLLMError:
            raise
        except Exception as error:  # transformers raises whatever its loaders do
            raise ConfigError(
                f"Cannot load the tokenizer of {step.model}. The preview, and the head node of a job with "
                f"chunk, need the model's files and their libraries. {describe(error)}"
            ) from None
