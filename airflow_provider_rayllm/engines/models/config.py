"""A model's JSON files, read without its weights or any library that could load them."""

import json
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from airflow_provider_rayllm.engines.models import hub
from airflow_provider_rayllm.engines.models.identity import ModelIdentity
from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.io.storage import paths
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.spec.access import Access
from airflow_provider_rayllm.spec.engine import EngineSettings

WITH_HEAD: dict[str, Any] = {"convert": "classify"}
"""The engine argument for a model whose classification head is to answer."""
_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length")
_NO_LENGTH = 10**9  # transformers writes 1e30 for none
_FOR_SPEECH = re.compile("Whisper|Canary|Asr|ASR|Transcribe|Wav2Vec2|ForCTC|ForAudio|ForSpeech")


class ModelConfig:
    """Each file is read only when it is asked for."""

    def __init__(self, settings: EngineSettings, identity: ModelIdentity, access: Access) -> None:
        self.name, self.arguments = settings.model, settings.vllm_kwargs
        self._identity, self._access = identity, access

    def file(self, name: str) -> Any:
        """Empty if the model has no such file."""
        # The hub's cache lists no subfolders, but only another file ever points into one.
        if "/" not in name and name not in self._identity.files:
            return {}
        if commit := self._identity.revision:
            data = Path(hub.download(self.name, self._access, commit, [name]), Path(name).name).read_bytes()
        else:
            found = Storage(self._access).read(paths.join(paths.normalize(self.name), name))
            data = found[0] if found else b"{}"
        try:
            return json.loads(data)
        except ValueError as error:
            raise ConfigError(f"{name} of {self.name} is not JSON: {error}.") from None

    @cached_property
    def values(self) -> Mapping[str, Any]:
        """``config.json``, as the engine will see it."""
        return {**self.file("config.json"), **self.arguments.get("hf_overrides", {})}

    @property
    def max_model_len(self) -> int | None:
        """As far as the settings and the files tell it."""
        if (given := str(self.arguments.get("max_model_len"))).isdecimal():
            return int(given)
        text = self.values.get("text_config") or self.values
        return min((text[key] for key in _LENGTH_KEYS if isinstance(text.get(key), int)), default=None)

    @property
    def surest_context(self) -> int | None:
        """No more than an engine will take, which also heeds the tokenizer's files."""
        if str(self.arguments.get("max_model_len")).isdecimal():
            return self.max_model_len
        of_sentences = self.file("sentence_bert_config.json").get("max_seq_length")
        of_the_tokenizer = self.file("tokenizer_config.json").get("model_max_length")
        lengths = filter(None, (self.max_model_len, of_sentences, of_the_tokenizer))
        return min((int(one) for one in lengths if one < _NO_LENGTH), default=None)

    @property
    def context_bytes(self) -> int | None:
        """The most that the whole context takes of a cache in 16 bits."""
        text, tokens = self.values.get("text_config") or self.values, self.max_model_len
        layers, heads, width = map(text.get, ("num_hidden_layers", "num_attention_heads", "hidden_size"))
        if not (tokens and layers and heads and width):
            return None
        per_token = (text.get("num_key_value_heads") or heads) * (text.get("head_dim") or width // heads)
        return 4 * tokens * layers * per_token if isinstance(per_token, int) else None

    @property
    def generation_defaults(self) -> Mapping[str, Any]:
        """``generation_config.json``, as the engine will see it."""
        source, name = self.arguments.get("generation_config", "auto"), "generation_config.json"
        if source == "auto":
            found = self.file(name)
        else:
            elsewhere = source != "vllm" and Storage(self._access).read(
                paths.join(paths.normalize(source), name)
            )
            found = json.loads(elsewhere[0]) if elsewhere else {}
        return {**found, **self.arguments.get("override_generation_config", {})}

    @property
    def reads_only_audio(self) -> bool:
        is_named_so = any(map(_FOR_SPEECH.search, self.values.get("architectures") or ()))
        return is_named_so or bool(self.values.get("is_encoder_decoder") and self.values.get("num_mel_bins"))

    @property
    def is_whisper(self) -> bool:
        return "WhisperForConditionalGeneration" in (self.values.get("architectures") or ())

    @property
    def reads_messages(self) -> bool:
        """sentence-transformers gives it every text through its chat template."""
        return "message" in (self.file("sentence_bert_config.json").get("modality_config") or ())

    @property
    def head(self) -> list[str] | None:
        """The name of each output of the model's classification head, if it has one."""
        names = self.values.get("architectures") or ()
        has_one = any(name.endswith(("ForSequenceClassification", "ForRanking")) for name in names)
        if not (has_one or WITH_HEAD.items() <= self.arguments.items()):
            return None
        if tokens := self.values.get("classifier_from_token"):  # vLLM makes the head from these tokens
            is_one = self.values.get("method") == "from_2_way_softmax"
            return list(tokens[1:] if is_one or self.values.get("is_original_qwen3_reranker") else tokens)
        labels = self.values.get("id2label") or {}
        unnamed = [f"LABEL_{number}" for number in range(self.values.get("num_labels", 2))]
        return [str(labels[number]) for number in sorted(labels, key=int)] or unnamed

    @property
    def head_activation(self) -> str | None:
        """The class in ``torch.nn`` that a cross-encoder's config asks for."""
        older = self.values.get("sbert_ce_default_activation_function")
        name = (self.values.get("sentence_transformers") or {}).get("activation_fn", older)
        return str(name).rpartition(".")[2] if name else None
