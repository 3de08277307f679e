import asyncio
from unittest import mock

import pytest

from airflow_provider_rayllm import triggers
from airflow_provider_rayllm.triggers.job import RayJobTrigger
from airflow_provider_rayllm.triggers.partition import PartitionTrigger


@pytest.mark.parametrize(
    "trigger",
    [RayJobTrigger({}, {}, 1), PartitionTrigger({}, None, "dag", "run", 1, 0)],
    ids=["job", "partition"],
)
@pytest.mark.parametrize(
    ("heartbeat_interval", "known_after", "fired_after"), [(5, 2, 10), (30, 2, 35), (5, 60, 60)]
)
def test_a_task_resumes_only_once_the_scheduler_can_know_that_it_deferred(
    trigger, heartbeat_interval, known_after, fired_after, monkeypatch
):
    now = 0

    async def sleep(seconds):
        nonlocal now
        now += max(0, seconds)

    async def outcome():
        await sleep(known_after)
        return {"verdict": "done"}

    async def events():
        return [(now, event.payload) async for event in trigger.run()]

    monkeypatch.setenv("AIRFLOW__WORKERS__MIN_HEARTBEAT_INTERVAL", str(heartbeat_interval))
    monkeypatch.setattr(triggers, "time", mock.Mock(monotonic=lambda: now))
    monkeypatch.setattr(triggers, "asyncio", mock.Mock(sleep=sleep))
    monkeypatch.setattr(trigger, "_wait_for_event", outcome)

    assert asyncio.run(events()) == [(fired_after, {"verdict": "done"})]


def test_the_job_is_stopped_although_the_triggerer_keeps_cancelling(monkeypatch):
    trigger, stopped = RayJobTrigger({}, {}, 1), []

    async def stop_slowly():
        await asyncio.sleep(0.1)
        stopped.append(True)

    async def as_the_triggerer():
        killing = asyncio.create_task(trigger.on_kill())
        while not (await asyncio.wait([killing], timeout=0.01))[0]:
            killing.cancel()

    monkeypatch.setattr(trigger, "_stop_the_job", stop_slowly)
    asyncio.run(as_the_triggerer())
    assert stopped
