"""An engine that sends each request to an OpenAI-compatible server, such as ``vllm serve``."""

from __future__ import annotations

import asyncio
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from airflow_provider_rayllm.engines.endpoint import strict, wire
from airflow_provider_rayllm.engines.endpoint.embeddings import INPUTS_PER_CALL, Embedder
from airflow_provider_rayllm.engines.endpoint.failures import RefusedRequestError, reading_a_reply
from airflow_provider_rayllm.engines.protocol import (
    Completion,
    EngineLimits,
    EngineLoad,
    EngineNeeds,
    EngineSetup,
    Request,
)
from airflow_provider_rayllm.errors import ConfigError, RowError, did_you_mean
from airflow_provider_rayllm.spec.sampling import StructuredOutputs
from airflow_provider_rayllm.spec.step import Step

if TYPE_CHECKING:
    from airflow_provider_rayllm.engines.endpoint.client import EndpointClient

_WRONG_FOR_ANY_FIELD: Any = [[{}]]
_TOKENS_ROUND_A_LABEL = 16
_NOT_STRICT = (
    "The JSON schema cannot be sent as a strict one, so the endpoint may not hold answers to it. Those that "
    "break it become error rows."
)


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
    assert spec.endpoint
    if twice := sorted(spec.endpoint.extra_body.keys() & spec.sampling_params.changed_fields().keys()):
        raise ConfigError(f"{', '.join(twice)} is in sampling_params and in endpoint.extra_body. Keep one.")
    if (prices := spec.endpoint.token_prices) and prices.output is None and not needs.pooling:
        raise ConfigError("endpoint.token_prices needs output too, the price of the tokens that are written.")


class EndpointEngine:
    _client: EndpointClient
    _embedder: Embedder

    def __init__(self, setup: EngineSetup) -> None:
        assert setup.settings.endpoint is not None
        self._model, self._config = setup.settings.model, setup.settings.endpoint
        self._secrets, self._pools = setup.access.secrets, bool(setup.needs.pooling)
        self.limits = EngineLimits(
            self._config.max_concurrency * (INPUTS_PER_CALL if self._pools else 1),
            tokenizes_itself=True,
            times_out_itself=True,
            batch_rows=INPUTS_PER_CALL if self._pools else None,
        )
        self.load = EngineLoad()
        self._fields = {"model": self._model, **self._config.extra_body}
        self._context_length: int | None = None
        self._has_chat_template, self._is_vllm = True, False
        self._chat_limit = "max_tokens"
        self._least_tokens: int | None = 1
        self._cools_labels = "temperature" not in self._config.extra_body
        self._accepted: dict[str, asyncio.Future[bool]] = {}
        self._not_strict = set[str]()

    async def start(self, warm_up: Request) -> None:
        # Not at the top, since a client checks its settings with this module and may have no aiohttp.
        from airflow_provider_rayllm.engines.endpoint.client import EndpointClient

        url = self._config.url
        if not hasattr(self, "_client"):  # it is started once for each step
            self._client = EndpointClient(self._config, self._secrets, self.load)
            self._embedder = Embedder(self._client, f"{url}/embeddings", self._fields)
        try:
            served = await self._read_the_models()
            try:
                await self._try(warm_up)
            except RowError as error:
                hint = self._hint(served)
                raise ConfigError(f"{url} cannot answer with this job's settings. {error}{hint}") from None
            if not served:  # it may have been down
                await self._read_the_models()
            self.load.cost = 0  # so that the cost is that of the rows' tokens
        except BaseException:
            await self.close()
            raise

    async def answer(self, request: Request) -> Completion:
        if self._pools:
            (result,) = await self.answer_batch([request])
            if isinstance(result, RowError):
                raise result
            return result
        limit = self._chat_limit
        try:
            return await self._generate(request)
        except RowError as error:
            # Older servers would ignore the newer name, so it is sent only to one that asks for it.
            if limit != "max_tokens" or "max_completion_tokens" not in str(error) or _is_too_long(error):
                raise
        self._chat_limit, self._accepted = "max_completion_tokens", {}
        return await self._generate(request)

    async def answer_batch(self, requests: Sequence[Request]) -> list[Completion | RowError]:
        return await self._embedder.embed(requests)

    def tokens_so_far(self, request: Request) -> None:
        return None

    async def reset(self) -> None:
        """It is never kept warm."""

    async def close(self) -> None:
        if hasattr(self, "_client"):
            await self._client.close()

    async def _read_the_models(self) -> list[str]:
        """Only the warm-up tells whether the model is served: Azure's list has no deployments."""
        served = await self._client.models()
        own = served.get(self._model, {})
        self._context_length = served.get(str(own.get("parent")), own).get("max_model_len")
        self._is_vllm = own.get("owned_by") == "vllm"
        return list(served)

    def _hint(self, served: list[str]) -> str:
        if served and self._model not in served:
            return f"\nIt does not list {self._model!r}. {did_you_mean(self._model, served)}"
        is_astray = not served and not self._config.url.endswith("/v1")
        return "\nIt lists no models. The address usually ends in /v1." if is_astray else ""

    async def _try(self, warm_up: Request) -> None:
        """One token's worth, so that a lacking feature fails the job once and not each of its rows."""
        self._least_tokens = _TOKENS_ROUND_A_LABEL if warm_up.options.labels else 1
        while True:
            sampling = {"n": 1, "max_tokens": self._least_tokens, "min_tokens": 0}
            try:
                result = await self.answer(
                    replace(warm_up, sampling=warm_up.sampling.model_copy(update=sampling))
                )
                break
            except RowError as error:
                if self._pools or not self._gives_way(warm_up, error):
                    raise
                self._accepted = {}
        if warm_up.options.labels and result.choices[0].text.lstrip()[:1] not in ("", "{"):
            raise RowError("It ignores JSON schemas, which task='classify' needs. Use task='generate'.")

    def _gives_way(self, warm_up: Request, error: RowError) -> bool:
        """Drops something of ours that the server may have refused. ``False`` once nothing is left."""
        said, own_limit = str(error).lower(), warm_up.sampling.max_tokens
        if "chat template" in said and warm_up.text is not None and self._has_chat_template:
            self._has_chat_template = False
        elif "temperature" in said and warm_up.options.labels and self._cools_labels:
            self._cools_labels = False  # OpenAI's reasoning models take none
        elif self._least_tokens != own_limit:
            self._least_tokens = own_limit
        else:
            return False
        return True

    async def _generate(self, request: Request) -> Completion:
        is_chat = request.messages is not None or (request.chat_if_possible and self._has_chat_template)
        url = f"{self._config.url}/{'chat/completions' if is_chat else 'completions'}"
        if request.options.may_call and not is_chat:
            raise RowError("Tools need a conversation, and a model with a chat template.")
        sampling, structured = request.sampling, request.sampling.structured_outputs
        if request.options.labels and not self._cools_labels:
            request = replace(request, sampling=sampling.model_copy(update={"temperature": None}))
        if structured and structured.json_schema:
            return await self._ask_strictly(request, structured.json_schema, url, is_chat)
        # Logprobs would be those of the JSON round the choice.
        if structured and structured.choice and sampling.logprobs is None and not await self._has_choice(url):
            as_json = {
                "structured_outputs": StructuredOutputs(
                    json_schema=strict.schema_of_labels(structured.choice)
                ),
                "max_tokens": sampling.max_tokens and sampling.max_tokens + _TOKENS_ROUND_A_LABEL,
            }
            completion = await self._generate(replace(request, sampling=sampling.model_copy(update=as_json)))
            for choice in completion.choices:
                choice.text = strict.label_in(choice.text)
            return completion
        return await self._ask(request, url, is_chat)

    async def _ask_strictly(
        self, request: Request, schema: strict.Schema, url: str, is_chat: bool
    ) -> Completion:
        if self._is_vllm:  # it holds an answer to any schema as it is written
            return await self._ask(request, url, is_chat)
        name = json.dumps(schema, default=str)
        if name not in self._not_strict and (form := strict.strict_form(schema)):
            try:
                completion = await self._ask(request, url, is_chat, form)
            except RefusedRequestError as error:  # each service takes another part of JSON Schema
                if not re.search(r"schema\b|\bstrict\b|response_format", str(error), re.IGNORECASE):
                    raise
            else:
                for choice in completion.choices if form != schema else ():
                    choice.text = strict.without_added_nulls(choice.text, schema)
                return completion
        completion = await self._ask(request, url, is_chat)
        self._not_strict.add(name)
        return replace(completion, warnings=[_NOT_STRICT])

    async def _ask(
        self, request: Request, url: str, is_chat: bool, strict_schema: strict.Schema | None = None
    ) -> Completion:
        body = wire.sampling_fields(request.sampling, is_chat)
        if strict_schema:
            body["response_format"]["json_schema"] |= {"schema": strict_schema, "strict": True}
        if is_chat and "max_tokens" in body:
            body[self._chat_limit] = body.pop("max_tokens")
        body.update(await self._chat_fields(request) if is_chat else {"prompt": request.text})
        if request.sampling.prompt_logprobs is not None:
            body["return_token_ids"] = True
        for name in sorted(body.keys() - wire.OPENAI_FIELDS):
            # Many servers drop an unknown field without a word. One that reads it refuses a senseless value.
            if await self._accepts(url, name, _WRONG_FOR_ANY_FIELD):
                raise RowError(f"The endpoint would ignore {name}, which is an extension of vLLM's.")
        body = self._fields | body
        # A call for each answer, since a reply counts the tokens of all its choices together.
        seeds = [None if request.seed is None else request.seed + step for step in range(request.sampling.n)]
        replies = await asyncio.gather(
            *(self._post(url, body if seed is None else {**body, "seed": _int64(seed)}) for seed in seeds),
            return_exceptions=True,
        )
        for reply in replies:
            if isinstance(reply, BaseException):
                raise reply
        with reading_a_reply():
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
        with reading_a_reply():
            return max(1, self._context_length - int(counted["count"]))

    async def _has_choice(self, url: str) -> bool:
        if await self._accepts(url, "structured_outputs", _WRONG_FOR_ANY_FIELD):
            return False
        return await self._accepts(url, "structured_outputs", {"choice": ["Hello"]})

    async def _accepts(self, url: str, field: str, value: Any) -> bool:
        """The server is asked once."""
        if (key := f"{field}={value}") not in self._accepted:
            is_chat = url.endswith("/chat/completions")
            prompt = {"messages": [{"role": "user", "content": "Hello"}]} if is_chat else {"prompt": "Hello"}
            limit = {self._chat_limit if is_chat else "max_tokens": self._least_tokens}
            body = {**self._fields, **(limit if self._least_tokens else {}), **prompt, field: value}
            self._accepted[key] = asyncio.ensure_future(self._client.accepts(url, body))
        try:
            return await asyncio.shield(self._accepted[key])
        except Exception:
            self._accepted.pop(key, None)
            raise


def _is_too_long(error: RowError) -> bool:
    return "maximum context length" in str(error) or "max_model_len" in str(error)


def _int64(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63
