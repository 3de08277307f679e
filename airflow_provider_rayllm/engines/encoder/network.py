"""The model in transformers, and its forward passes over texts of similar length."""

import array
import bisect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoTokenizer
from transformers.utils import logging

from airflow_provider_rayllm.engines.models.fetch import local_model
from airflow_provider_rayllm.engines.protocol import EncoderModel, EngineSetup, PairIds
from airflow_provider_rayllm.errors import ConfigError

# Python takes longer to launch a small model's pass than a GPU to run it, so passes are as large as is safe.
_GPU_PASS_TOKENS, _GPU_BYTES_PER_TOKEN = 131_072, 2**18
_CPU_PASS_TOKENS = 2048


class Network:
    def __init__(self, setup: EngineSetup, encoder: EncoderModel) -> None:
        arguments = setup.settings.vllm_kwargs
        self._encoder, self._device = encoder, "cuda" if setup.gpus else "cpu"
        usual = _CPU_PASS_TOKENS
        if setup.gpus:
            memory = setup.gpus * torch.cuda.get_device_properties(0).total_memory
            usual = min(_GPU_PASS_TOKENS, int(memory / _GPU_BYTES_PER_TOKEN))
        self._pass_tokens = max(encoder.max_model_len, int(arguments.get("max_num_batched_tokens") or usual))
        self._model = _load(setup, encoder, arguments).to(self._device)
        self._unpooled = _unpooled_tokens(setup, encoder) if encoder.unpooled_prompt else 0
        self._padding = self._model.config.pad_token_id or 0
        torch.backends.cuda.enable_cudnn_sdp(False)  # it makes a plan for each new shape, and most are new
        # On a GPU the largest pass, so that a lack of memory shows at the start.
        rows = self._pass_tokens // encoder.max_model_len if setup.gpus else 1
        self.width: int = self([[0] * encoder.max_model_len] * (rows - 1) + [[0]]).shape[1]

    def __call__(self, texts: Sequence[list[int]]) -> np.ndarray:
        """A row of float32 for each text."""
        order = np.argsort([-len(ids) for ids in texts], kind="stable")
        with torch.inference_mode():
            passes = [self._forward(some) for some in self._passes([texts[at] for at in order.tolist()])]
            results: np.ndarray = torch.cat(passes).cpu().numpy()
        return results[np.argsort(order)]

    def _passes(self, longest_first: list[list[int]]) -> Iterator[list[list[int]]]:
        start = 0
        while start < len(longest_first):
            longest = len(longest_first[start])
            most = self._pass_tokens // longest
            # A pass of some size ends where the texts would be a third padding.
            short = bisect.bisect(longest_first, -longest * 2 / 3, start, key=lambda ids: -len(ids))
            stop = min(start + most, max(short, start + most // 8))
            yield longest_first[start:stop]
            start = stop

    def _forward(self, texts: list[list[int]]) -> torch.Tensor:
        positions = np.arange(len(texts[0]))
        is_token = positions < np.array([len(ids) for ids in texts])[:, None]
        ids = np.full(is_token.shape, self._padding, np.int64)
        flat = array.array("I")  # it reads a list four times as fast as numpy
        for text in texts:
            flat.fromlist(text)
        ids[is_token] = flat
        arrays = {"input_ids": ids, "attention_mask": is_token}
        if isinstance(texts[0], PairIds):
            second_at = np.array([one.second_at for one in texts if isinstance(one, PairIds)])
            arrays["token_type_ids"] = (positions >= second_at[:, None]).astype(np.int64)
        inputs = {name: torch.from_numpy(one).to(self._device) for name, one in arrays.items()}
        return self._activate(self._pool(self._model(**inputs)[0], inputs["attention_mask"]))

    def _pool(self, output: torch.Tensor, is_token: torch.Tensor) -> torch.Tensor:
        if self._encoder.pooling == "head":
            return output.float()
        if self._unpooled < output.shape[1]:  # the warm-up is shorter
            output, is_token = output[:, self._unpooled :], is_token[:, self._unpooled :]
        if self._encoder.pooling == "mean":
            total = torch.where(is_token[..., None], output, 0).sum(1, dtype=torch.float32)
            return total / is_token.sum(1, keepdim=True)
        return output[:, 0].float()

    def _activate(self, pooled: torch.Tensor) -> torch.Tensor:
        match self._encoder.activation:
            case "normalize":
                return torch.nn.functional.normalize(pooled)
            case "softmax":
                return pooled.softmax(-1)
            case "sigmoid":
                return pooled.sigmoid()
        return pooled


def _unpooled_tokens(setup: EngineSetup, encoder: EncoderModel) -> int:
    """As sentence-transformers counts them: with a special token before the prompt, but none after it."""
    source, prompt = local_model(setup.settings.model, setup.access), encoder.unpooled_prompt
    tokenizer = AutoTokenizer.from_pretrained(
        source, revision=setup.revision, token=setup.access.secrets.hf_token
    )
    ids = tokenizer.encode(prompt.lower() if encoder.lowers_case else prompt)
    return len(ids) - (ids[-1] in tokenizer.all_special_ids)


def _load(setup: EngineSetup, encoder: EncoderModel, arguments: Mapping[str, Any]) -> Any:
    logging.disable_progress_bar()
    source = local_model(setup.settings.model, setup.access)
    hub = {"revision": setup.revision, "token": setup.access.secrets.hf_token}
    config = AutoConfig.from_pretrained(source, **hub)
    config.update(arguments.get("hf_overrides", {}))
    dtype = arguments.get("dtype", "auto" if setup.gpus else "float32")
    if dtype == "auto":  # as in vLLM
        dtype = "bfloat16" if config.dtype == torch.bfloat16 else "float16"
    kind = AutoModelForSequenceClassification if encoder.pooling == "head" else AutoModel
    model, report = kind.from_pretrained(source, config=config, dtype=dtype, output_loading_info=True, **hub)
    # transformers would fill them at random. No embedding passes through the pooler.
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith("pooler.")):
        raise ConfigError(
            f"{setup.settings.model} has no weights for {', '.join(missing[:3])}. Save it whole."
        )
    return model.eval()
