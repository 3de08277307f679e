"""vLLM with a Whisper model. A request is one piece of a recording."""

from __future__ import annotations

import math
from functools import cached_property
from typing import TYPE_CHECKING, cast

from airflow_provider_rayllm.engines.protocol import SAMPLE_RATE, Choice, Completion, Heard, Request
from airflow_provider_rayllm.engines.vllm.engine import VLLMEngine
from airflow_provider_rayllm.engines.vllm.requests import next_token_params, refusals
from airflow_provider_rayllm.errors import RowError

if TYPE_CHECKING:
    from vllm.inputs import EngineInput
    from vllm.model_executor.models import SupportsTranscription

_NEVER = -100.0


class SpeechEngine(VLLMEngine):
    async def answer(self, request: Request) -> Completion:
        return await (self._transcribe(request) if request.language else self._listen(request))

    async def _listen(self, request: Request) -> Completion:
        """Whisper's first token is the language, or the one for no speech."""
        languages = self._languages
        no_speech = self._vocabulary["<|notimestamps|>"] - 1  # its name differs between the models
        output = await self._generate(request, next_token_params([*languages.values(), no_speech]))
        logprobs = (output.outputs[0].logprobs or [])[0]
        odds = {code: math.exp(logprobs[token].logprob) for code, token in languages.items()}
        best = max(odds, key=odds.__getitem__)
        heard = Heard(best, odds[best] / (sum(odds.values()) or 1), math.exp(logprobs[no_speech].logprob))
        return Completion(len(output.prompt_token_ids or ()), heard=heard)

    async def _transcribe(self, request: Request) -> Completion:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        if request.language not in self._languages:
            raise RowError(f"The model has no language {request.language!r}.")
        params = SamplingParams(
            temperature=0,
            max_tokens=request.sampling.max_tokens,
            logprobs=0,
            logit_bias=dict(self._suppressed) or None,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        output = await self._generate(request, params)
        (one,), prompt_tokens = output.outputs, len(output.prompt_token_ids or ())
        choice = Choice(one.text.strip(), str(one.finish_reason), len(one.token_ids))
        mean_logprob = (one.cumulative_logprob or 0) / max(1, len(one.token_ids))
        return Completion(prompt_tokens, [choice], scores=[mean_logprob])

    async def _render(self, request: Request) -> EngineInput:
        from vllm.config.speech_to_text import SpeechToTextConfig, SpeechToTextParams
        from vllm.renderers.inputs.preprocess import parse_model_prompt

        assert request.sound is not None
        model, config = self._llm.model_config, SpeechToTextConfig(sample_rate=SAMPLE_RATE)
        if request.language:
            params = SpeechToTextParams(request.sound, config, model, request.language)
            prompt = self._whisper.get_generation_prompt(params)
        else:
            prompt = self._whisper.get_language_detection_prompt(request.sound, config)
        with refusals(ValueError):
            (rendered,) = await self._llm.renderer.render_cmpl_async([parse_model_prompt(model, prompt)])
        return cast("EngineInput", rendered)

    @cached_property
    def _whisper(self) -> type[SupportsTranscription]:
        from vllm.model_executor.model_loader import get_model_cls

        return cast("type[SupportsTranscription]", get_model_cls(self._llm.model_config))

    @cached_property
    def _vocabulary(self) -> dict[str, int]:
        return self._llm.renderer.get_tokenizer().get_vocab()

    @cached_property
    def _languages(self) -> dict[str, int]:
        """All that the model has a token for. vLLM's server detects only 57, and Bengali is not one."""
        codes = [*self._whisper.supported_languages, *self._whisper.get_other_languages()]
        return {code: token for code in codes if (token := self._vocabulary.get(f"<|{code}|>"))}

    @cached_property
    def _suppressed(self) -> dict[int, float]:
        """The model's own list of what is not speech, which transformers applies and vLLM does not."""
        tokens = self._llm.model_config.try_get_generation_config().get("suppress_tokens")
        return dict.fromkeys(tokens or (), _NEVER)
