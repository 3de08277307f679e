"""The size of a model that has only a config, as with vLLM's ``load_format="dummy"``."""

import json
from pathlib import Path


def estimate_weight_bytes(folder: str) -> int | None:
    """For a dense decoder in 16 bits. ``None`` if the config describes anything else."""
    try:
        config = json.loads(Path(folder, "config.json").read_text())
        hidden, heads = config["hidden_size"], config["num_attention_heads"]
        attention = 2 * hidden * hidden * (1 + (config.get("num_key_value_heads") or heads) / heads)
        feed_forward = hidden * (
            2 * config["ffn_dim"] if "ffn_dim" in config else 3 * config["intermediate_size"]
        )
        embeddings = config["vocab_size"] * hidden * (1 if config.get("tie_word_embeddings", True) else 2)
        parameters = config["num_hidden_layers"] * (attention + feed_forward) + embeddings
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return None if any("expert" in name for name in config) else int(2 * parameters)
