"""The pool's decisions, with no Ray and no waiting."""

import asyncio
from unittest.mock import AsyncMock, MagicMock, Mock

import pytest

from airflow_provider_rayllm.engines.protocol import EngineLimits, EngineSetup
from airflow_provider_rayllm.errors import ConfigError, RayLLMError
from airflow_provider_rayllm.runtime.pool.engine_pool import EnginePool, worthwhile_workers
from airflow_provider_rayllm.runtime.pool.failure import EngineFailure, Service, WorkerLostError
from airflow_provider_rayllm.runtime.pool.meter import Meter
from airflow_provider_rayllm.runtime.pool.placement import plan_placement
from airflow_provider_rayllm.spec.access import Access
from airflow_provider_rayllm.spec.pool import PoolSettings
from airflow_provider_rayllm.status.summary import Summary

DIED, KILLED, LOST, STALLED = (
    EngineFailure(kind, f"It {kind}.") for kind in ("died", "killed", "lost", "stalled")
)


class Script:
    """A cluster and a workload. Each engine meets the next ending: a bare failure is one at its start."""

    rows_left, rows_expected, is_finished = 1000, 1000, False

    def __init__(self, *endings, can_grow=True, **settings):
        self.endings, self.given_up, self.launched = list(endings), [], []
        self.reservation = Mock(ready=AsyncMock(return_value=[]), launch=self._launch)
        self.backend = Mock(can_grow=can_grow, nodes=lambda: [{"CPU": 2}], free_resources=dict)
        self.backend.configure_mock(warm=None, close=AsyncMock())
        self.backend.reserve.return_value = self.reservation
        self.settings, self.meter = PoolSettings(model="m", **settings), Meter()
        self.assign, self.give_up = AsyncMock(), self.given_up.append
        setup = EngineSetup(self.settings, Access())
        self.likely_setup, self.engine_setup = Mock(return_value=setup), AsyncMock(return_value=setup)

    def _launch(self, engines):
        ending = self.endings.pop(0) if self.endings else Service(None)
        start = {"return_value": EngineLimits(8) if isinstance(ending, Service) else ending}
        if ending in (KILLED, LOST):
            start = {"side_effect": WorkerLostError(ending)}
        self.launched.append(Mock(ending=ending, call=AsyncMock(**start), close=AsyncMock()))
        return self.launched[-1]

    def is_served_elsewhere(self):
        return False

    async def serve(self, worker, limits, slot):
        self.is_finished |= worker.ending.failure is None
        return worker.ending

    def run(self):
        """The error, if the pool gave up."""
        placement = plan_placement(self.settings, [], cpu_build=True)
        try:
            asyncio.run(EnginePool(self.backend, self.settings, placement, self, self.meter).run())
        except RayLLMError as error:
            return error
        finally:
            assert [worker.close.await_count for worker in self.launched] == [1] * len(self.launched)
            assert self.reservation.release.call_count == self.backend.reserve.call_count


@pytest.mark.slow
@pytest.mark.parametrize(
    "service",
    [
        Service(KILLED, windows_saved=0.01),
        Service(LOST, windows_saved=0.01),
        Service(DIED, windows_saved=1),
        Service(DIED, found_a_poison_row=True),
        Service(STALLED, seconds=3600),
    ],
)
def test_a_pool_that_gets_further_goes_on(service):
    script = Script(*[service] * 30)
    assert (script.run(), script.meter.engine_restarts) == (None, 30)


@pytest.mark.parametrize(
    ("ending", "starts", "message"),
    [
        (Service(DIED, windows_saved=0.5), 9, "The engine died 9 time(s) without getting further"),
        (Service(KILLED), 9, "A worker was lost 9 time(s) without getting further"),
        (DIED, 3, "The engine did not start. It died."),
        (KILLED, 3, "The engine did not start. It killed."),
        (LOST, 9, "The engine did not start. It lost."),
        (STALLED, 1, "The engine did not start. It stalled."),
    ],
)
def test_failures_that_lead_nowhere_are_bounded_and_named(ending, starts, message):
    script = Script(*[ending] * 30)
    assert str(script.run()).startswith(message)
    assert (len(script.launched), script.given_up) == (starts, [0])


@pytest.mark.parametrize(("retryable", "kind"), [(True, RayLLMError), (False, ConfigError)])
def test_a_fatal_failure_ends_the_pool_at_once(retryable, kind):
    script = Script(Service(EngineFailure("fatal", "No.", retryable)))
    error = script.run()
    assert (type(error), str(error), len(script.launched)) == (kind, "No.", 1)


def test_one_slot_that_is_given_up_leaves_the_work_to_the_others():
    script = Script(STALLED, num_workers=2)
    assert (script.run(), script.given_up) == (None, [0])


@pytest.mark.parametrize("rows_at_first", [1, 1000], ids=["never started", "released while idle"])
def test_all_workers_come_for_rows_that_arrive_later(rows_at_first):
    script, slots = Script(num_workers=3), []
    script.rows_left, script.meter = (
        rows_at_first,
        MagicMock(rows=1, rows_per_second=0, is_rate_limited=False),
    )
    script.meter.engines, all_serve = {"placed": 1}, asyncio.Barrier(3)

    async def serve(worker, limits, slot):
        slots.append(slot)
        script.rows_left = 1000
        if not 0 < slot < min(3, rows_at_first):
            async with asyncio.timeout(10):
                await all_serve.wait()
            script.is_finished = True
        return Service(None)

    script.serve = serve
    assert (script.run(), len(slots)) == (None, 3 if rows_at_first == 1 else 5)


@pytest.mark.slow
@pytest.mark.parametrize(("is_served_elsewhere", "code"), [(True, None), (False, "no_room")])
def test_the_wait_for_room_has_no_limit_while_another_model_works(is_served_elsewhere, code):
    script = Script(timeouts={"resources": 0.1})
    script.is_served_elsewhere = lambda: is_served_elsewhere
    script.reservation.ready = lambda: asyncio.sleep(0.7 if is_served_elsewhere else 60, [])
    assert getattr(script.run(), "code", None) == code


def test_a_job_that_can_never_fit_is_refused_before_anything_is_reserved():
    script = Script(can_grow=False, gpus_per_worker=1)
    assert "One worker needs 1 GPU" in str(script.run())
    script.backend.reserve.assert_not_called()


@pytest.mark.parametrize(("rows", "rate", "workers"), [(10**6, 0, 0), (20_000, 200, 0), (120_000, 200, 5)])
def test_workers_are_added_only_for_rows_that_outlast_their_start(rows, rate, workers):
    assert worthwhile_workers(rows, rate, start_seconds=60) == workers


def test_time_is_booked_to_what_the_job_waits_for(mocker):
    clock = mocker.patch("airflow_provider_rayllm.runtime.pool.meter.time").monotonic
    clock.return_value = 0
    meter, summary = Meter(), Summary(output_path="out")
    with meter.counting("placed"):
        clock.return_value += 50
        meter.enter_stage("running")
        clock.return_value += 5
        with meter.counting("serving"):
            clock.return_value += 20
            meter.enter_stage("finishing")
        clock.return_value += 3
    meter.fill_in(summary)
    assert summary.seconds_by_phase == {
        "planning": 50,
        "starting the engine": 5,
        "generating": 20,
        "finishing": 3,
    }


def test_phases_are_listed_in_a_jobs_order_though_saved_shards_are_published_first():
    meter, summary = Meter(), Summary(output_path="out")
    meter.enter_stage("finishing")
    meter.enter_stage("running")
    meter.fill_in(summary)
    assert list(summary.seconds_by_phase) == ["planning", "waiting for resources", "finishing"]
