"""An engine that sends each request to an OpenAI-compatible server, such as ``vllm serve``."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from airflow_provider_rayllm.engines.endpoint import wire
from airflow_provider_rayllm.engines.protocol import (
    Completion,
    EngineLimits,
    EngineLoad,
    EngineNeeds,
    EngineSetup,
    Request,
)
from airflow_provider_rayllm.errors import ConfigError, RowError, describe, did_you_mean
from airflow_provider_rayllm.spec.step import Step

if TYPE_CHECKING:
    from airflow_provider_rayllm.engines.endpoint.client import EndpointClient

_WRONG_FOR_ANY_FIELD: Any = [[{}]]
_ONE_TOKEN_IS_TOO_FEW = "output limit was reached"  # OpenAI's refusal, for a model that must think first


def check_supported(spec: Step, needs: EngineNeeds) -> None:
    """Refuse what no endpoint offers. `EndpointEngine.start` asks the server about the rest."""
    reasons = {
        "lora_config (give the name under which the server offers the adapter as model)": spec.lora_config,
        "vllm_kwargs (they belong on the server's command line)": spec.vllm_kwargs,
        "truncate_prompts": spec.truncate_prompts,
        "embeddings of images": needs.pooling and needs.max_images,
    }
    lacking = [name for name, used in reasons.items() if used] + wire.unsupported_fields(spec.sampling_params)
    if lacking:
        raise ConfigError(
            f"An endpoint offers no {'; no '.join(lacking)}. Remove that, or remove endpoint to run an "
            "engine of your own."
        )


class EndpointEngine:
    _client: EndpointClient

    def __init__(self, setup: EngineSetup) -> None:
        assert setup.settings.endpoint is not None
        self._model, self._config = setup.settings.model, setup.settings.endpoint
        self._secrets, self._pools = setup.access.secrets, bool(setup.needs.pooling)
        self.limits = EngineLimits(self._config.max_concurrency, tokenizes_itself=True, times_out_itself=True)
        self.load = EngineLoad()
        self._context_length: int | None = None
        self._has_chat_template = True
        self._chat_limit = "max_tokens"
        self._ignores_field: dict[str, asyncio.Future[bool]] = {}

    async def start(self, warm_up: Request) -> None:
        # Not at the top, since a client checks its settings with this module and may have no aiohttp.
        from airflow_provider_rayllm.engines.endpoint.client import EndpointClient

        self._client = EndpointClient(self._config, self._secrets)
        try:
            await self._find_the_model()
            await self._try(warm_up)
        except BaseException:
            await self.close()
            raise

    async def answer(self, request: Request) -> Completion:
        if self._pools:
            return await self._embed(request)
        limit = self._chat_limit
        try:
            return await self._generate(request)
        except RowError as error:
            # Older servers would ignore the newer name, so it is sent only to one that asks for it.
            if limit != "max_tokens" or "max_completion_tokens" not in str(error) or _is_too_long(error):
                raise
        self._chat_limit, self._ignores_field = "max_completion_tokens", {}
        return await self._generate(request)

    def tokens_so_far(self, request: Request) -> None:
        return None

    async def reset(self) -> None:
        """It is never kept warm."""

    async def close(self) -> None:
        if hasattr(self, "_client"):
            await self._client.close()

    async def _find_the_model(self) -> None:
        url, model = self._config.url, self._model
        try:
            served = {item["id"]: item for item in (await self._client.call(f"{url}/models"))["data"]}
        except (RowError, KeyError, TypeError) as error:
            raise ConfigError(
                f"{url}/models is not a list of models ({describe(error)}). The address usually ends in /v1."
            ) from None
        if model not in served:
            raise ConfigError(f"{url} does not serve {model!r}. {did_you_mean(model, served)}")
        self._context_length = served.get(served[model].get("parent"), served[model]).get("max_model_len")

    async def _try(self, warm_up: Request) -> None:
        """One token's worth, so that a lacking feature fails the job once and not each of its rows."""
        sampling = warm_up.sampling.model_copy(update={"n": 1, "max_tokens": 1, "min_tokens": 0})
        warm_up = replace(warm_up, sampling=sampling)
        try:
            try:
                await self.answer(warm_up)
            except RowError as error:
                if warm_up.text is None or "chat template" not in str(error).lower():
                    raise
                self._has_chat_template = False
                await self.answer(warm_up)
        except RowError as error:
            if _ONE_TOKEN_IS_TOO_FEW in str(error):
                return
            raise ConfigError(f"{self._config.url} cannot answer with this job's settings. {error}") from None

    async def _embed(self, request: Request) -> Completion:
        body: dict[str, Any] = {"model": self._model, "encoding_format": "float"}
        if request.messages is None:
            body["input"] = request.text
        else:
            body["messages"] = request.messages
        if dimensions := request.options.dimensions:
            body["dimensions"] = dimensions
        reply = await self._client.call(f"{self._config.url}/embeddings", body)
        with _reading_a_reply():
            tokens = (reply.get("usage") or {}).get("prompt_tokens") or 0
            (vector,) = (one["embedding"] for one in reply["data"])
            if len(vector) != (dimensions or len(vector)):
                raise ValueError("the vector has another number of dimensions")
            return Completion(tokens, embedding=vector)

    async def _generate(self, request: Request) -> Completion:
        is_chat = request.messages is not None or (request.chat_if_possible and self._has_chat_template)
        url = f"{self._config.url}/{'chat/completions' if is_chat else 'completions'}"
        if request.options.may_call and not is_chat:
            raise RowError("Tools need a conversation, and a model with a chat template.")
        body = {"model": self._model, **wire.sampling_fields(request.sampling, is_chat)}
        if is_chat and "max_tokens" in body:
            body[self._chat_limit] = body.pop("max_tokens")
        body.update(await self._chat_fields(request) if is_chat else {"prompt": request.text})
        if request.sampling.prompt_logprobs is not None:
            body["return_token_ids"] = True
        for name in sorted(body.keys() - wire.OPENAI_FIELDS):
            if not await self._knows(name, url, is_chat):
                raise RowError(f"The endpoint would ignore {name}, which is an extension of vLLM's.")
        # A call for each answer, since a reply counts the tokens of all its choices together.
        seeds = [None if request.seed is None else request.seed + step for step in range(request.sampling.n)]
        replies = await asyncio.gather(
            *(self._post(url, body if seed is None else {**body, "seed": _int64(seed)}) for seed in seeds),
            return_exceptions=True,
        )
        for reply in replies:
            if isinstance(reply, BaseException):
                raise reply
        with _reading_a_reply():
            return wire.completion_of([reply for reply in replies if isinstance(reply, dict)], request)

    async def _chat_fields(self, request: Request) -> dict[str, Any]:
        options, arguments = request.options, dict(request.chat_template_kwargs or {})
        as_fields = {name: arguments.pop(name, value) for name, value in options.template_arguments.items()}
        fields = {
            "messages": await asyncio.to_thread(wire.messages_of, request)
            if request.images
            else wire.messages_of(request),
            "chat_template": request.chat_template,
            "add_generation_prompt": arguments.pop("add_generation_prompt", None),
            "continue_final_message": arguments.pop("continue_final_message", None),
            "tools": arguments.pop("tools", None),
            "tool_choice": options.tool_choice if options.tools else None,
            "parallel_tool_calls": options.parallel_tool_calls if options.tools else None,
            "chat_template_kwargs": arguments or None,
            **as_fields,
        }
        if fields["continue_final_message"]:
            fields["add_generation_prompt"] = False
        return {name: value for name, value in fields.items() if value is not None}

    async def _post(self, url: str, body: dict[str, Any]) -> Any:
        """An engine of our own shortens ``max_tokens`` to what the context holds, where a server refuses."""
        if body.keys() & wire.LIMITS:
            try:
                return await self._client.call(url, body)
            except RowError as error:
                if not (_is_too_long(error) and self._context_length):
                    raise
            body = {name: value for name, value in body.items() if name not in wire.LIMITS}
        if "prompt" in body:  # here, no limit would mean 16 tokens
            body = {**body, "max_tokens": await self._room_after(body["prompt"])}
        return await self._client.call(url, body)

    async def _room_after(self, prompt: str) -> int:
        if not self._context_length:
            raise ConfigError(
                "This endpoint does not tell its context length, so raw prompts need max_tokens."
            )
        url = f"{self._config.url.removesuffix('/v1')}/tokenize"
        counted = await self._client.call(url, {"model": self._model, "prompt": prompt})
        with _reading_a_reply():
            return max(1, self._context_length - int(counted["count"]))

    async def _knows(self, field: str, url: str, is_chat: bool) -> bool:
        """Many servers drop an unknown field without a word. One that reads it refuses a senseless value."""
        if field not in self._ignores_field:
            prompt = {"messages": [{"role": "user", "content": "Hello"}]} if is_chat else {"prompt": "Hello"}
            limit = self._chat_limit if is_chat else "max_tokens"
            body = {"model": self._model, limit: 1, **prompt, field: _WRONG_FOR_ANY_FIELD}
            self._ignores_field[field] = asyncio.ensure_future(self._client.accepts(url, body))
        try:
            return not await asyncio.shield(self._ignores_field[field])
        except Exception:
            self._ignores_field.pop(field, None)
            raise


@contextmanager
def _reading_a_reply() -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, IndexError, AttributeError, ValueError) as error:
        raise RowError(f"The endpoint's reply lacks what was asked for ({describe(error)}).") from None


def _is_too_long(error: RowError) -> bool:
    return "maximum context length" in str(error) or "max_model_len" in str(error)


def _int64(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63
