"""The real client against services with a rate limit, on a clock that skips every wait."""

import asyncio
import itertools
import math
import random
from collections import Counter

import pytest

from airflow_provider_rayllm.engines.endpoint.client import EndpointClient
from airflow_provider_rayllm.engines.endpoint.replies import Reply
from airflow_provider_rayllm.engines.protocol import EngineLoad
from airflow_provider_rayllm.errors import RayLLMError
from airflow_provider_rayllm.spec.access import Secrets
from airflow_provider_rayllm.spec.engine import EndpointConfig


class SkippingLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        super().__init__()
        self.now = 1000.3
        self._selector.select = self.skip

    def skip(self, seconds):
        self.now += seconds
        return []

    def time(self):
        return self.now


def window(calls, seconds):
    """Each limit gives the seconds to wait, or 0."""
    counts = Counter()

    def wait(now):
        counts[now // seconds] += 1
        return seconds - now % seconds if counts[now // seconds] > calls else 0

    return wait


def bucket(rate, size):
    full_at = 0

    def wait(now):
        nonlocal full_at
        if (early := full_at - now - (size - 1) / rate) > 0:
            return early
        full_at = max(full_at, now) + 1 / rate
        return 0

    return wait


def play(limit, seconds, workers=1, tells=True, latency=0.5):
    """When each call came, and whether it was throttled."""
    calls = []

    async def exchange(url, body):
        loop = asyncio.get_running_loop()
        await asyncio.sleep(random.uniform(0.01, 0.03))
        calls.append((loop.time() - 1000.3, bool(wait := limit(loop.time()))))
        await asyncio.sleep(0.02 if wait else latency * random.uniform(0.5, 1.5))
        return Reply(429, "Slow down", wanted_pause=math.ceil(wait) * tells) if wait else Reply(200, "", {})

    async def ask(client):
        for _ in itertools.count():
            await client.call("http://llm.test/v1/chat/completions", {})

    async def run():
        config = EndpointConfig(url="http://llm.test/v1")
        clients = [EndpointClient(config, Secrets(), EngineLoad()) for _ in range(workers)]
        for client in clients:
            client._exchange = exchange
        asking = [asyncio.create_task(ask(client)) for client in clients for _ in range(64)]
        ended, _ = await asyncio.wait(asking, timeout=seconds, return_when="FIRST_EXCEPTION")
        for client in clients:
            await client.close()
        for task in ended:
            task.result()

    random.seed(1)
    with asyncio.Runner(loop_factory=SkippingLoop) as runner:
        runner.run(run())
    return calls


@pytest.mark.parametrize(
    ("limit", "rate", "options"),
    [
        (lambda: window(10, 1), 10, {}),
        (lambda: window(10, 1), 10, {"workers": 4}),
        (lambda: window(300, 60), 5, {}),
        (lambda: bucket(10, 600), 10, {}),
        (lambda: bucket(1, 1), 1, {}),
    ],
)
def test_the_rate_settles_just_below_the_limit(limit, rate, options):
    settled = [is_throttled for at, is_throttled in play(limit(), 180, **options) if at >= 60]
    assert sum(settled) <= 0.1 * len(settled)
    assert settled.count(False) >= 0.7 * rate * 120


@pytest.mark.parametrize("share", [0.02, 0.2])
def test_a_service_that_throttles_at_any_rate_is_not_slowed_to_a_crawl(share):
    calls = play(lambda now: random.random() < share, 120, tells=False, latency=4)
    assert len(calls) > 0.5 * 120 * 64 / 4


def test_a_service_that_throttles_everything_fails_the_job_in_the_usual_time():
    with pytest.raises(RayLLMError, match="No request gets through"):
        play(lambda now: now > 1010, 300, tells=False)
