"""Finds adapters that would kill vLLM's engine, or that it would apply wrongly without a word."""

import json
import re
from functools import cached_property
from pathlib import Path
from typing import Any

from airflow_provider_rayllm.engines.models.tensors import Tensor, read_tensors
from airflow_provider_rayllm.errors import ConfigError

CONFIG_FILE = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")

_UNSUPPORTED = (
    "use_dora",
    "modules_to_save",
    "rank_pattern",
    "alpha_pattern",
    "lora_bias",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "layer_replication",
)
_LORA_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_(embedding_)?([AB])(?:\.weight)?")
_UNPACKED_TYPES = ("F32", "F16", "BF16", "F8_E4M3", "F8_E5M2")

Shapes = dict[str, tuple[int, ...]]


def rank_of(config_text: bytes) -> int:
    """The rank in an adapter's config. Raise `ConfigError` if vLLM cannot apply such an adapter."""
    try:
        config = json.loads(config_text)
        rank, _, _ = int(config["r"]), float(config["lora_alpha"]), config["target_modules"]
    except (ValueError, KeyError, TypeError):
        rank = 0
    if rank < 1 or config.get("peft_type", "LORA") != "LORA":
        raise ConfigError(f"its {CONFIG_FILE} is not that of a PEFT LoRA adapter")
    used = [name for name in _UNSUPPORTED if config.get(name)]
    used += ["bias"] if config.get("bias", "none") != "none" else []
    if used:
        raise ConfigError(f"vLLM cannot apply {', '.join(used)}. Merge the adapter into its model instead")
    return rank


class BaseModel:
    """The files of the model that adapters are applied to."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder

    def check_weights(self, adapter: Path, rank: int) -> None:
        modules: dict[str, Shapes] = {}
        for name, shape in _read_shapes(adapter).items():
            if match := _LORA_TENSOR.fullmatch(name):
                modules.setdefault(match[1], {})[match[3]] = shape
            elif not name.endswith(".base_layer.weight"):
                raise ConfigError(f"it holds {name}, which is not a LoRA weight")
        if not modules:
            raise ConfigError("it holds no LoRA weights")
        for module, halves in modules.items():
            if len(halves) != 2 or any(len(shape) < 2 for shape in halves.values()):
                raise ConfigError(f"its weights for {module} are not complete")
            if ".experts" not in module:  # PEFT stacks these, in a layout that only the engine can check
                self._check_module(module, halves["A"], halves["B"], rank)

    def _check_module(self, module: str, down: tuple[int, ...], up: tuple[int, ...], rank: int) -> None:
        if (down[0], up[1]) != (rank, rank):
            raise ConfigError(f"its config says rank {rank}, but {module} has rank {down[0]}")
        if not self._layers or module.endswith("lm_head"):  # a tied head is in no file
            return
        layers = self._layers.get(self._layer_key(module))
        if not layers:
            raise ConfigError(f"it was made for another model: this one has no {module}")
        sizes = [sorted(layer.shape) for layer in layers if layer and layer.dtype in _UNPACKED_TYPES]
        if len(sizes) == len(layers) and sorted((down[1], up[0])) not in sizes:
            raise ConfigError(f"it was made for another model: {module} has another size here")

    def check_tokenizer(self, adapter: Path) -> None:
        own, base = _vocabulary(adapter), self._base_vocabulary
        if own and base and own != base:
            raise ConfigError(
                "it comes with a tokenizer that differs from the model's. Merge it into the model, or set "
                "vllm_kwargs={'tokenizer': <the adapter's folder>} to use that tokenizer for every row"
            )

    def _layer_key(self, module: str) -> str:
        # transformers renames the parts of a multimodal model as it loads them.
        numbered = re.search(r"\w+\.\d+\..*", module)
        if self._is_multimodal:
            return numbered[0] if numbered else module.rpartition(".")[2]
        return module.removeprefix("transformer.")

    @cached_property
    def _is_multimodal(self) -> bool:
        return self._folder is not None and "vision_config" in _read_json(self._folder / "config.json")

    @cached_property
    def _layers(self) -> dict[str, list[Tensor | None]]:
        """A quantized layer may have no plain weight, so it stands here as ``None``."""
        tensors: dict[str, Tensor] = {}
        for file in self._folder.glob("*.safetensors") if self._folder else ():
            tensors.update(read_tensors(str(file)))
        layers: dict[str, list[Tensor | None]] = {}
        for module in {name.rpartition(".")[0] for name in tensors}:
            layers.setdefault(self._layer_key(module), []).append(tensors.get(f"{module}.weight"))
        return layers

    @cached_property
    def _base_vocabulary(self) -> dict[str, int]:
        return _vocabulary(self._folder) if self._folder else {}


def _read_shapes(adapter: Path) -> Shapes:
    safe, pickled = (adapter / name for name in WEIGHT_FILES)
    try:
        if safe.exists():
            return {name: tensor.shape for name, tensor in read_tensors(str(safe)).items()}
        import torch

        tensors = torch.load(pickled, map_location="meta", weights_only=True)
        return {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    except Exception as error:
        raise ConfigError(f"its weights cannot be read: {error}") from None


def _vocabulary(folder: Path) -> dict[str, int]:
    tokenizer = _read_json(folder / "tokenizer.json")
    if not tokenizer:
        plain = _read_json(folder / "vocab.json")
        added = _read_json(folder / "tokenizer_config.json").get("added_tokens_decoder", {})
        return plain and plain | {token["content"]: int(number) for number, token in added.items()}
    words = tokenizer.get("model", {}).get("vocab", {})
    if isinstance(words, list):
        words = {word: number for number, (word, _score) in enumerate(words)}
    return {**words, **{token["content"]: token["id"] for token in tokenizer.get("added_tokens", [])}}


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError):
        raise ConfigError(f"{path} is not valid JSON") from None
