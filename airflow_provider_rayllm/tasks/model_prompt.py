"""The prompt that sentence-transformers puts before a text, which vLLM knows nothing of."""

from airflow_provider_rayllm.engines.models.config import ModelConfig
from airflow_provider_rayllm.engines.models.pooling import leaves_out_the_prompt
from airflow_provider_rayllm.engines.protocol import VECTOR
from airflow_provider_rayllm.spec.prompts import ChatConfig
from airflow_provider_rayllm.spec.step import Step
from airflow_provider_rayllm.tasks import task_of
from airflow_provider_rayllm.tasks.prompt import PromptBuilder


def default_prompt(spec: Step, model: ModelConfig) -> str:
    """For a text to embed, or a pair's query. The words that a template starts with take its place."""
    if spec.prompt_config or not (spec.query_column or task_of(spec).pooling == VECTOR):
        return ""
    if not spec.query_column and PromptBuilder(spec).words[0]:
        return ""
    saved = model.file("config_sentence_transformers.json")
    return (saved.get("prompts") or {}).get(saved.get("default_prompt_name")) or ""


def unpooled_prompt(spec: Step, model: ModelConfig) -> str:
    """The start of every text that the model reads, but leaves out of the vector."""
    if task_of(spec).pooling != VECTOR or isinstance(spec.prompt_config, ChatConfig):
        return ""
    prompt = default_prompt(spec, model) or PromptBuilder(spec).words[0]
    return prompt if prompt and leaves_out_the_prompt(model) else ""
