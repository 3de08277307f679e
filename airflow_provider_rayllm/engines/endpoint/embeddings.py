"""Embeds many texts in a call."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from airflow_provider_rayllm.engines.endpoint.failures import FailedTwiceError, reading_a_reply
from airflow_provider_rayllm.engines.protocol import Completion, Request
from airflow_provider_rayllm.errors import RowError

if TYPE_CHECKING:
    from airflow_provider_rayllm.engines.endpoint.client import EndpointClient

# Text Embeddings Inference takes no more, and so many of OpenAI's longest inputs still fit in its call.
INPUTS_PER_CALL = 32

Result = Completion | RowError


class Embedder:
    def __init__(self, client: EndpointClient, url: str, fields: dict[str, Any]) -> None:
        """``fields`` go with every call."""
        self._client, self._url = client, url
        self._fields: dict[str, Any] = {"encoding_format": "float", **fields}
        self._most_inputs = INPUTS_PER_CALL

    async def embed(self, requests: Sequence[Request]) -> list[Result]:
        def kind(request: Request) -> object:
            """A call has one number of dimensions, and holds texts or one conversation."""
            return id(request) if request.messages else (request.options.dimensions,)

        runs, most = (list(run) for _, run in itertools.groupby(requests, kind)), self._most_inputs
        return await self._embed_each(run[at : at + most] for run in runs for at in range(0, len(run), most))

    async def _embed_each(self, groups: Iterable[list[Request]]) -> list[Result]:
        return list(itertools.chain.from_iterable(await asyncio.gather(*map(self._embed_together, groups))))

    async def _embed_together(self, requests: list[Request]) -> list[Result]:
        """A call that fails is halved, until the input that is at fault stands alone."""
        try:
            return await self._call(requests)
        except RowError as error:
            if len(requests) == 1:
                return [error]
            was_refused = not isinstance(error, FailedTwiceError)
        half = (len(requests) + 1) // 2
        results = await self._embed_each([requests[:half], requests[half:]])
        if was_refused and not any(isinstance(one, RowError) for one in results):  # they were only too many
            self._most_inputs = min(self._most_inputs, half)
        return results

    async def _call(self, requests: list[Request]) -> list[Result]:
        first, texts = requests[0], [request.text or "" for request in requests]
        if first.image_sources:
            raise RowError("An endpoint offers no embeddings of images.")
        body = self._fields | ({"dimensions": size} if (size := first.options.dimensions) else {})
        if first.messages:
            body["messages"] = first.messages
        else:
            body["input"] = texts if len(texts) > 1 else first.text
        reply = await self._client.call(self._url, body, persists=len(requests) == 1)
        with reading_a_reply():
            data = {one.get("index", at): one["embedding"] for at, one in enumerate(reply["data"])}
            if len(reply["data"]) != len(texts):
                raise ValueError(f"{len(reply['data'])} vectors for {len(texts)} inputs")
            vectors = [list(map(float, data[at])) for at in range(len(texts))]
            if any(not vector or len(vector) != (size or len(vector)) for vector in vectors):
                raise ValueError("the vector has another number of dimensions")
            usage = reply.get("usage") or {}
            tokens = _shares(int(usage.get("prompt_tokens") or usage.get("total_tokens") or 0), texts)
        return [Completion(count, embedding=vector) for count, vector in zip(tokens, vectors, strict=True)]


def _shares(tokens: int, texts: list[str]) -> list[int]:
    """A reply counts only the tokens of the whole call. These are by length, and have that sum."""
    ends = list(itertools.accumulate((max(len(text), 1) for text in texts), initial=0))
    return [tokens * end // ends[-1] - tokens * start // ends[-1] for start, end in itertools.pairwise(ends)]
