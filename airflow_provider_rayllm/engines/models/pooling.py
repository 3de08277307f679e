"""How a model from sentence-transformers makes one vector of its tokens.

Where vLLM cannot read or compute that, it takes the first or the last token, and says nothing.
"""

from dataclasses import dataclass
from typing import Any

from airflow_provider_rayllm.engines.models.config import ModelConfig
from airflow_provider_rayllm.errors import ConfigError

_VLLM_READS = "sentence_transformers.models."
_TYPES = {"mean": "MEAN", "mean_tokens": "MEAN", "cls": "CLS", "cls_token": "CLS", "lasttoken": "LAST"}
_VLLMS_DEFAULT_FOR = {
    "CLS": ("bert", "roberta", "xlm-roberta", "camembert", "modernbert", "nomic_bert", "new"),
    "LAST": ("llama", "mistral", "qwen2", "qwen3", "qwen3_vl", "gemma2"),
}
_SIZE_KEYS = ("out_features", "word_embedding_dimension", "embedding_dimension")
_WAY_OUT = "To choose the pooling yourself, set pooling_type in vllm_kwargs.pooler_config."


@dataclass(frozen=True)
class Pooling:
    type: str
    """As vLLM names it."""
    normalizes: bool
    is_plain: bool
    """The model has no other part, such as a dense layer."""
    pooler_config: dict[str, Any] | None
    """What vLLM must be told."""
    includes_prompt: bool


def check_dense_layers(model: ModelConfig) -> None:
    for name in (module["type"] for module in model.file("modules.json")):
        if name.startswith("sentence_transformers.") and name.endswith(".dense.Dense"):
            raise ConfigError(
                f"vLLM would skip the dense layer of {model.name}. In its modules.json, replace {name} "
                f"with {_VLLM_READS}Dense."
            )


def vector_size(model: ModelConfig) -> int | None:
    """``None`` unless its settings or its last module say. Its width alone does not: it may project."""
    size: int | None = (model.arguments.get("pooler_config") or {}).get("dimensions")
    last = [one for one in model.file("modules.json") if one["type"].endswith((".Pooling", ".Dense"))][-1:]
    if size or not last:
        return size
    config = model.file(f"{last[0]['path']}/config.json")
    return next(filter(None, map(config.get, _SIZE_KEYS)), None)


def leaves_out_the_prompt(model: ModelConfig) -> bool:
    try:
        pooling = pooling_of(model)
    except ConfigError:  # the task has let it pass, so the user chose another
        return False
    if pooling is None or pooling.includes_prompt or pooling.type == "LAST":
        return False
    return "pooling_type" not in (model.arguments.get("pooler_config") or {})


def pooling_of(model: ModelConfig) -> Pooling | None:
    """``None`` if its files name none. Raises `ConfigError` if no engine would compute the model's vector."""
    modules = model.file("modules.json")
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    if "Pooling" not in kinds:
        return None
    at, normalizes = kinds.index("Pooling"), "Normalize" in kinds
    if skipped := [*kinds[1:at], *sorted(set(kinds[at + 1 :]) - {"Dense", "Dropout", "Normalize"})]:
        raise ConfigError(f"vLLM would skip the {skipped[0]} in modules.json of {model.name}. {_WAY_OUT}")
    file = f"{modules[at]['path']}/config.json"
    if not (config := model.file(file)):
        raise ConfigError(f"{model.name} lacks {file}. Copy the model with its subfolders. {_WAY_OUT}")
    switches = [name for name in config if name.startswith("pooling_mode_") and config[name]]
    named = config.get("pooling_mode") or [name.removeprefix("pooling_mode_") for name in switches] or "mean"
    mode = named if isinstance(named, str) else " and ".join(named)
    # That one differs from the mean by a factor alone.
    pooling_type = "MEAN" if mode == "mean_sqrt_len_tokens" and normalizes else _TYPES.get(mode)
    if pooling_type is None:
        raise ConfigError(f"{model.name} pools by {mode}, which vLLM cannot. {_WAY_OUT}")

    is_read = bool(switches) and modules[at]["type"].startswith(_VLLM_READS)
    # An argument that changes no vector would still keep a stored output from resuming.
    is_default = model.values.get("model_type") in _VLLMS_DEFAULT_FOR.get(pooling_type, ())
    is_default &= normalizes and "model_impl" not in model.arguments
    told = None if is_read or is_default else {"seq_pooling_type": pooling_type, "use_activation": normalizes}
    is_plain = kinds == ["Transformer", "Pooling", "Normalize"][: len(kinds)] and not modules[0].get("path")
    is_plain &= all(module["type"].startswith("sentence_transformers.") for module in modules)
    return Pooling(pooling_type, normalizes, is_plain, told, config.get("include_prompt", True))
