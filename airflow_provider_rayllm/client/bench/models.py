"""Models with the layers of a well-known one and random weights, so that nothing large is downloaded."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from airflow_provider_rayllm.errors import ConfigError, describe, did_you_mean
from airflow_provider_rayllm.io.storage.store import Store

_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "vocab.json",
    "merges.txt",
)

_LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_act": "silu",
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}

SHAPES: dict[str, dict[str, Any]] = {
    "opt-1.3b": {
        "architectures": ["OPTForCausalLM"],
        "model_type": "opt",
        "activation_function": "relu",
        "do_layer_norm_before": True,
        "ffn_dim": 8192,
        "hidden_size": 2048,
        "max_position_embeddings": 2048,
        "num_attention_heads": 32,
        "num_hidden_layers": 24,
        "word_embed_proj_dim": 2048,
        "torch_dtype": "float16",
    },
    "llama-3.1-8b": {
        **_LLAMA,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_hidden_layers": 32,
        "num_key_value_heads": 8,
    },
    "tiny": {
        **_LLAMA,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_attention_heads": 2,
        "num_hidden_layers": 2,
        "num_key_value_heads": 2,
    },
}


class BenchTokenizer:
    """A tokenizer from a folder or the hub, loaded without transformers."""

    def __init__(self, source: str) -> None:
        try:
            from tokenizers import Tokenizer
        except ImportError:
            raise ConfigError("rayllm bench needs the tokenizers package, which comes with vLLM.") from None
        self.folder = Path(source) if Path(source).is_dir() else _download_tokenizer(source)
        if not (self.folder / "tokenizer.json").is_file():
            raise ConfigError(f"{source} has no tokenizer.json. Give another model as --tokenizer.")
        self._tokenizer = Tokenizer.from_file(str(self.folder / "tokenizer.json"))
        self._tokenizer.no_truncation()
        self.size: int = self._tokenizer.get_vocab_size()

    def count_tokens(self, text: str) -> int:
        return len(self._tokenizer.encode(text, add_special_tokens=False))

    def one_token_words(self) -> list[str]:
        """The words that are one token each when they follow a space."""
        first = self._tokenizer.encode("a", add_special_tokens=False).ids
        # Decoded alone, a token may lose the space before it.
        texts = self._tokenizer.decode_batch([[*first, token] for token in range(self.size)])
        words = (text.partition(" ")[2] for text in texts)
        return [word for word in words if word.isascii() and word.isalpha() and word.islower()]


def model_folder(shape: str, tokenizer: BenchTokenizer, storage: Store) -> Path:
    """A folder for ``load_format="dummy"``. Its path is stable, as vLLM keys its compile cache on it."""
    if shape not in SHAPES:
        raise ConfigError(f"Unknown shape {shape!r}. {did_you_mean(shape, SHAPES)}")
    config = {**SHAPES[shape], "vocab_size": tokenizer.size}
    files = {"config.json": json.dumps(config, indent=2).encode()}
    for name in _TOKENIZER_FILES:
        if (tokenizer.folder / name).is_file():
            files[name] = (tokenizer.folder / name).read_bytes()
    digest = hashlib.sha256(b"".join(files.values())).hexdigest()[:12]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "rayllm" / "bench" / f"{shape}-{digest}"
    for name, content in files.items():
        if not (folder / name).exists():
            storage.write(str(folder / name), content)  # atomic, since another benchmark may read it
    return folder


def _download_tokenizer(name: str) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    not_served = (EntryNotFoundError, OSError, ValueError)
    try:
        folder = Path(hf_hub_download(name, "tokenizer.json")).parent
    except not_served as error:
        raise ConfigError(
            f"{name!r} is neither a folder nor a tokenizer that the hub serves. Give one as "
            f"--tokenizer. {describe(error)}"
        ) from None
    for file in _TOKENIZER_FILES[1:]:
        with suppress(*not_served):
            hf_hub_download(name, file)
    return folder
