"""HTTP calls to an OpenAI-compatible server, with bounded concurrency and back-off."""

import asyncio
import itertools
import json
import random
import uuid
from typing import Any

import aiohttp

from airflow_provider_rayllm.engines.endpoint.failures import (
    FailedTwiceError,
    OutOfCreditError,
    RefusedRequestError,
)
from airflow_provider_rayllm.engines.endpoint.http_proxy import proxy_for
from airflow_provider_rayllm.engines.endpoint.pacing import Pacer
from airflow_provider_rayllm.engines.endpoint.replies import Reply
from airflow_provider_rayllm.engines.protocol import EngineLoad
from airflow_provider_rayllm.errors import ConfigError, RayLLMError, RowError, describe
from airflow_provider_rayllm.spec.access import Secrets
from airflow_provider_rayllm.spec.engine import EndpointConfig

_FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 60.0
# Each takes a whole request_timeout, which by default is ten minutes.
_MOST_RETRIES_AFTER_SILENCE = 2


class EndpointClient:
    def __init__(self, config: EndpointConfig, secrets: Secrets, load: EngineLoad) -> None:
        self._config, self._secrets, self._load = config, secrets, load
        key = secrets.endpoint_api_key
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers={"Authorization": f"Bearer {key}"} if key else {},
            json_serialize=_as_json,
            proxy=proxy_for(config.url),
            timeout=aiohttp.ClientTimeout(total=config.request_timeout, sock_connect=10),
        )
        # Held during a pause too, so that a busy server gets fewer requests and not other ones.
        self._room, self._pacer = asyncio.Semaphore(config.max_concurrency), Pacer(load, _backoff)
        self._answered = self._pauses_when_answered = self._under_way = self._on_their_first_try = 0
        self._warm_up: tuple[str, dict[str, Any]] | None = None
        """The first request that was answered."""
        self._probe: asyncio.Task[Reply] | None = None
        self._shut_out: RayLLMError | None = None

    async def call(self, url: str, body: dict[str, Any], *, persists: bool = True) -> Any:
        """Raises `RowError` if the fault is this request's, and `RayLLMError` if no request gets through.

        Unless it ``persists``, a request that fails while others are answered is tried only twice.
        """
        async with self._room:
            failures_alone = failures_of_all = 0
            answered = self._answered
            for tries_made in itertools.count():
                await self._end_if_shut_out()
                reply = await self._send(url, body, is_first=not tries_made)
                if reply.is_an_answer:
                    return reply.data
                is_alone = await self._is_alone(reply)
                await self._end_if_shut_out()
                if is_alone and reply.is_a_refusal:
                    raise RefusedRequestError(f"The endpoint {self._told(reply)}")
                failures_alone = failures_alone + 1 if is_alone else 0
                if self._answered != answered:
                    answered, failures_of_all = self._answered, 0
                elif not self._on_their_first_try:  # a long answer may be under way
                    failures_of_all += 1
                if not self._on_their_first_try:  # while all calls pause together, few tries are this one's
                    failures_of_all = max(failures_of_all, self._pacer.pauses - self._pauses_when_answered)
                retries = self._config.max_retries
                if reply.timed_out:
                    retries = min(retries, _MOST_RETRIES_AFTER_SILENCE)
                # One failure proves nothing: an outage may have ended just before the probe.
                if failures_alone > max(retries if persists else 1, 1):
                    raise (RowError if persists else FailedTwiceError)(
                        f"The endpoint answers others, but {failures_alone} times {self._told(reply)}"
                    )
                if failures_of_all > retries and not is_alone:
                    raise RayLLMError(
                        f"No request gets through to {url}. On the last of {failures_of_all} tries it "
                        f"{self._told(reply).rstrip('.')}.",
                        code="endpoint_unavailable",
                    )
                await asyncio.sleep(max(_backoff(tries_made) * random.uniform(0.5, 1), _pause_for(reply)))

    async def accepts(self, url: str, body: dict[str, Any]) -> bool:
        try:
            await self.call(url, body, persists=False)
        except RowError:
            return False
        return True

    async def models(self) -> dict[str, dict[str, Any]]:
        """By their names. Empty if the service keeps them to itself."""
        reply = await self._exchange(f"{self._config.url}/models", None)
        match reply.is_an_answer and reply.data:
            case {"data": list(listed)} | list(listed):
                return {str(one["id"]): one for one in listed if isinstance(one, dict) and "id" in one}
        return {}

    async def close(self) -> None:
        if self._probe:
            self._probe.cancel()
        await self._session.close()

    def _told(self, reply: Reply) -> str:
        text = self._secrets.redact(reply.message)
        return f"answered {reply.status}: {text}" if reply.status else f"gave no reply: {text}"

    async def _is_alone(self, failure: Reply) -> bool:
        """Whether the service answers other requests."""
        if failure.is_throttled or failure.is_out_of_credit or failure.status == 401:
            self._check_the_account(failure)
            return False
        if self._warm_up is None:  # so the failed one holds no row
            self._check_the_account(failure)
            # A gateway may list the models while they are down.
            return failure.is_a_refusal or (failure.status == 500 and bool(await self.models()))
        # An answer to a probe that set out before this failure says nothing of it.
        earlier = await asyncio.shield(self._probe) if self._probe and not self._probe.done() else None
        if not self._probe or (self._probe.done() and (earlier is None or earlier.is_an_answer)):
            url, body = self._warm_up
            self._probe = asyncio.create_task(self._send(url, body if failure.is_a_refusal else _anew(body)))
        probe = await asyncio.shield(self._probe)
        self._check_the_account(probe)
        return probe.is_an_answer

    def _check_the_account(self, reply: Reply) -> None:
        told = f"{self._config.url} {self._told(reply).rstrip('.')}."
        if reply.is_out_of_credit or reply.speaks_of_money:
            self._shut_out = OutOfCreditError(f"The account is out of credit. {told}")
        elif reply.status in (401, 403):
            self._shut_out = ConfigError(f"{told} Check the key in endpoint_conn_id.")

    async def _end_if_shut_out(self) -> None:
        if self._shut_out:
            while True:  # the answers that are under way are paid for, so they get the time to be saved
                is_quiet = not self._under_way
                await asyncio.sleep(0.05)
                if is_quiet:
                    raise self._shut_out

    async def _send(self, url: str, body: dict[str, Any], is_first: bool = False) -> Reply:
        sent_in = await self._pacer.turn()
        self._under_way += 1
        self._on_their_first_try += is_first
        try:
            reply = await self._exchange(url, body)
        finally:
            self._under_way -= 1
            self._on_their_first_try -= is_first
        if reply.is_throttled:
            self._pacer.throttled(sent_in, _pause_for(reply))
        if not url.endswith("/tokenize"):
            self._book(reply)
            if reply.is_an_answer:
                self._answered, self._pauses_when_answered = self._answered + 1, self._pacer.pauses
                self._warm_up = self._warm_up or (url, body)
        return reply

    def _book(self, reply: Reply) -> None:
        if (prices := self._config.token_prices) is None:
            return
        if tokens := reply.tokens:
            self._load.cost += prices.of(*tokens)
        elif reply.is_an_answer and self._warm_up is None:
            raise ConfigError(
                f"{self._config.url} does not say how many tokens it used, so the cost cannot be known. "
                "Remove endpoint.token_prices, and max_cost."
            )

    async def _exchange(self, url: str, body: dict[str, Any] | None) -> Reply:
        try:
            # A redirect would turn the POST into a GET, or take the prompts to another host.
            method = "GET" if body is None else "POST"
            async with self._session.request(method, url, json=body, allow_redirects=False) as response:
                text = (await response.read()).decode(errors="replace")
        except aiohttp.ClientError as error:
            return Reply(0, describe(error))
        except TimeoutError:
            return Reply(0, f"request_timeout is {self._config.request_timeout:g} s.", timed_out=True)
        return Reply.read(response.status, response.headers, text, body)


def _backoff(tries_made: int) -> float:
    return float(min(_FIRST_PAUSE_SECONDS * 2 ** min(tries_made, 16), _LONGEST_PAUSE_SECONDS))


def _pause_for(reply: Reply) -> float:
    return min(reply.wanted_pause, _LONGEST_PAUSE_SECONDS)


def _anew(warm_up: dict[str, Any]) -> dict[str, Any]:
    """With another prompt, which a gateway cannot answer from its cache while the model is down."""
    text = f"Hello {uuid.uuid4().hex[:6]}"
    prompts = {"messages": [{"role": "user", "content": text}], "prompt": text, "input": text}
    return {name: prompts.get(name, value) for name, value in warm_up.items()}


def _as_json(body: Any) -> str:
    try:
        return json.dumps(body)
    except TypeError as error:  # a row's message can hold a date or bytes
        raise RowError(f"The request cannot be sent as JSON. {error}") from None
