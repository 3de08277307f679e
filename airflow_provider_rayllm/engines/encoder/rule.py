"""Which jobs the encoder engine takes: those for which it is sure to compute what vLLM does."""

from airflow_provider_rayllm.engines.models.config import ModelConfig
from airflow_provider_rayllm.engines.models.pooling import pooling_of
from airflow_provider_rayllm.engines.protocol import VECTOR, EncoderModel, EngineNeeds
from airflow_provider_rayllm.errors import ConfigError

# For each family, the positions that no token can take.
_FAMILIES = {"bert": 0, "distilbert": 0, "roberta": 2, "xlm-roberta": 2, "camembert": 2, "mpnet": 2}
# Padding wastes too much on longer texts, and there vLLM's work for a request hardly counts.
_MOST_TOKENS = 512
_OF_OTHER_MODELS = ("auto_map", "quantization_config", "is_decoder", "is_matryoshka", "matryoshka_dimensions")
_FOLLOWED = {"revision", "dtype", "hf_overrides", "max_model_len", "max_num_seqs", "max_num_batched_tokens"}
_WITHOUT_BEARING = {"convert", "enforce_eager", "gpu_memory_utilization", "trust_remote_code"}
_DTYPES = ("auto", "float16", "bfloat16", "float32")
_POOLINGS = {"MEAN": "mean", "CLS": "first"}


def encoder_for(model: ModelConfig, needs: EngineNeeds) -> EncoderModel | None:
    """``None`` leaves the job to vLLM. Only the settings and the model's files decide, never the machine."""
    arguments = model.arguments
    # The steps decide on pooler_config, since the model's own pooling may have put it there.
    others = arguments.keys() - _FOLLOWED - _WITHOUT_BEARING - {"pooler_config"}
    if not needs.pooling or needs.max_images or others:
        return None
    config = model.values
    if config.get("model_type") not in _FAMILIES or any(map(config.get, _OF_OTHER_MODELS)):
        return None
    sentences = model.file("sentence_bert_config.json")
    positions = config.get("max_position_embeddings", _MOST_TOKENS) - _FAMILIES[config["model_type"]]
    longest = min(
        positions,
        sentences.get("max_seq_length")
        or model.file("tokenizer_config.json").get("model_max_length", positions),
    )
    length = arguments.get("max_model_len", longest)
    is_usual = type(length) is int and 0 < length <= min(longest, _MOST_TOKENS)
    steps = _head_steps(model) if model.head else _embedding_steps(model)
    is_asked_for = (needs.pooling == VECTOR) == (model.head is None)
    if not (steps and is_usual and is_asked_for and arguments.get("dtype", "auto") in _DTYPES):
        return None
    return EncoderModel(*steps, max_model_len=length, lowers_case=bool(sentences.get("do_lower_case")))


def _embedding_steps(model: ModelConfig) -> tuple[str, str | None] | None:
    try:
        pooling = pooling_of(model)
    except ConfigError:  # the task has let it pass, so the user chose another
        return None
    if not (pooling and pooling.is_plain and pooling.type in _POOLINGS):
        return None
    if model.arguments.get("pooler_config") != pooling.pooler_config:
        return None
    return _POOLINGS[pooling.type], "normalize" if pooling.normalizes else None


def _head_steps(model: ModelConfig) -> tuple[str, str | None] | None:
    names = model.values.get("architectures", ())
    if "pooler_config" in model.arguments or not any(
        one.endswith("ForSequenceClassification") for one in names
    ):
        return None
    usual = "softmax" if len(model.head or ()) > 1 else "sigmoid"
    activations = {
        "regression": None,
        "single_label_classification": usual,
        "multi_label_classification": "sigmoid",
        "Identity": None,
        "Sigmoid": "sigmoid",
        None: usual,
    }
    named = model.values.get("problem_type") or model.head_activation
    return ("head", activations[named]) if named in activations else None
