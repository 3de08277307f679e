"""Translates between our requests and vLLM's."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, cast

from airflow_provider_rayllm.engines.protocol import (
    VECTOR,
    Candidate,
    Choice,
    Completion,
    Logprobs,
    PairIds,
    Request,
)
from airflow_provider_rayllm.engines.vllm.parsers import AnswerParser, ReasoningArguments, needs_parsing
from airflow_provider_rayllm.errors import RowError, describe, did_you_mean
from airflow_provider_rayllm.spec.sampling import SamplingParams

if TYPE_CHECKING:
    import vllm
    from vllm.config import VllmConfig
    from vllm.logprobs import PromptLogprobs, SampleLogprobs
    from vllm.tasks import PoolingTask
    from vllm.tokenizers import TokenizerLike

# Fields whose None stands for the model's own default, from its generation_config.json.
_FROM_THE_MODEL = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


@contextmanager
def refusals(*kinds: type[Exception]) -> Iterator[None]:
    """These kinds, and vLLM's own exceptions, are how vLLM refuses one request."""
    try:
        yield
    except Exception as error:
        kind, cause = type(error), error.__cause__ or error
        is_a_refusal = issubclass(kind, kinds) or kind.__module__.startswith("vllm.")
        if not is_a_refusal or kind.__name__ == "EngineDeadError" or isinstance(cause, ImportError):
            raise
        raise RowError(f"vLLM refused the request. {describe(cause)}") from None


class Generation:
    """What ``generate`` takes for one request. Raises `RowError` for a request that vLLM cannot serve."""

    def __init__(
        self,
        request: Request,
        config: VllmConfig,
        tokenizer: TokenizerLike,
        model_defaults: Mapping[str, Any],
    ) -> None:
        import vllm

        _check_sampling(request.sampling, config)
        with refusals(ValueError, TypeError):  # the latter for a field that this vLLM lacks
            arguments = _sampling_arguments(request.sampling, model_defaults)
            self.parser = AnswerParser(request, config, tokenizer) if needs_parsing(request, config) else None
            self.reasoning: ReasoningArguments = self.parser.adjust(arguments) if self.parser else {}
            self.params = vllm.SamplingParams(**{**arguments, "seed": request.seed}, skip_clone=True)


def _check_sampling(sampling: SamplingParams, config: VllmConfig) -> None:
    """Refuse what vLLM would accept, and then die of or ignore."""
    if detection := sampling.repetition_detection:
        from vllm.sampling_params import RepetitionDetectionParams

        known = [field.name for field in dataclasses.fields(RepetitionDetectionParams)]
        for name in detection.keys() - known:
            raise RowError(f"repetition_detection has no {name!r}. {did_you_mean(name, known)}")
    vocabulary = config.model_config.get_vocab_size()
    for name in ("stop_token_ids", "logprob_token_ids", "allowed_token_ids", "logit_bias"):
        for token in getattr(sampling, name) or ():
            if not 0 <= token < vocabulary:
                raise RowError(f"{name} holds {token}, but the model's ids go from 0 to {vocabulary - 1}.")
    if structured := sampling.structured_outputs:
        if structured.whitespace_pattern is not None:
            raise RowError("vLLM ignores whitespace_pattern. Use disable_any_whitespace.")
        for name in ("disable_any_whitespace", "disable_additional_properties"):
            if getattr(structured, name) and not getattr(config.structured_outputs_config, name):
                raise RowError(
                    f"vLLM takes {name} for the whole engine. Set it in the job's sampling_params."
                )


def _sampling_arguments(sampling: SamplingParams, model_defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments for vLLM's own ``SamplingParams``."""
    from vllm import sampling_params as vllm

    arguments = {name: model_defaults[name] for name in _FROM_THE_MODEL if name in model_defaults}
    # Only what was changed is passed, so a field that one vLLM lacks troubles only those who use it.
    changed = sampling.model_dump(exclude_defaults=True)
    arguments |= {name: value for name, value in changed.items() if not name.startswith("dry_")}
    arguments |= {"max_tokens": sampling.max_tokens, "output_kind": vllm.RequestOutputKind.FINAL_ONLY}
    if structured := arguments.get("structured_outputs"):
        structured["json"] = structured.pop("json_schema", None)
        arguments["structured_outputs"] = vllm.StructuredOutputsParams(**structured)
    if detection := arguments.get("repetition_detection"):
        arguments["repetition_detection"] = vllm.RepetitionDetectionParams(**detection)
    if sampling.uses_dry:
        from airflow_provider_rayllm.engines.vllm.dry import extra_args

        arguments["extra_args"] = {**(sampling.extra_args or {}), **extra_args(sampling)}
    return arguments


def next_token_params(wanted: list[int] | None) -> vllm.SamplingParams:
    """For the logprobs of these tokens after the prompt: one forward pass, and no text."""
    from vllm import sampling_params as vllm

    return vllm.SamplingParams(
        temperature=0,
        max_tokens=1,
        logprob_token_ids=wanted,
        detokenize=False,
        output_kind=vllm.RequestOutputKind.FINAL_ONLY,
        skip_clone=True,
    )


def pooling_params(request: Request, pooling: str) -> vllm.PoolingParams:
    from vllm import PoolingParams

    params = PoolingParams(task=cast("PoolingTask", pooling), dimensions=request.options.dimensions)
    if isinstance(ids := request.token_ids, PairIds):
        from vllm.entrypoints.pooling.scoring.utils import compress_token_type_ids

        types = [0] * ids.second_at + [1] * (len(ids) - ids.second_at)
        params.extra_kwargs = {"compressed_token_type_ids": compress_token_type_ids(types)}
    return params


def to_pooled_completion(output: vllm.PoolingRequestOutput[vllm.PoolingOutput], pooling: str) -> Completion:
    tokens, values = len(output.prompt_token_ids), output.outputs.data.tolist()
    if pooling == VECTOR:
        return Completion(tokens, embedding=values)
    return Completion(tokens, cached_tokens=output.num_cached_tokens or 0, scores=values)


def to_completion(output: vllm.RequestOutput, tokenizer: TokenizerLike) -> Completion:
    prompt = output.prompt_token_ids or []
    return Completion(
        prompt_tokens=len(prompt),
        cached_tokens=output.num_cached_tokens or 0,
        prompt_logprobs=_logprobs(output.prompt_logprobs, prompt, tokenizer),
        choices=[
            Choice(
                text=one.text,
                finish_reason=str(one.finish_reason),
                generated_tokens=len(one.token_ids),
                logprobs=_logprobs(one.logprobs, one.token_ids, tokenizer),
            )
            for one in sorted(output.outputs, key=lambda one: one.index)
        ],
    )


def _logprobs(
    positions: PromptLogprobs | SampleLogprobs | None, token_ids: Sequence[int], tokenizer: TokenizerLike
) -> Logprobs | None:
    if positions is None:
        return None
    return [
        [
            Candidate(
                token_id=token_id,
                token=entry.decoded_token
                if entry.decoded_token is not None
                else tokenizer.decode([token_id]),
                logprob=entry.logprob,
                rank=entry.rank,
                chosen=token_id == chosen,
            )
            for token_id, entry in (candidates or {}).items()
        ]
        for candidates, chosen in zip(positions, token_ids, strict=False)
    ]
