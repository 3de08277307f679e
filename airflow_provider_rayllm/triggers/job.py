"""Follows a Ray job while its task is deferred."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from asgiref.sync import sync_to_async

from airflow_provider_rayllm.client.cluster.api import JobsApi
from airflow_provider_rayllm.client.cluster.progress import ProgressLines
from airflow_provider_rayllm.client.cluster.watch import JobWatch
from airflow_provider_rayllm.hooks._connections import Connections
from airflow_provider_rayllm.hooks._metrics import emit_progress
from airflow_provider_rayllm.hooks._task_states import task_states
from airflow_provider_rayllm.hooks.ray_job import cluster_of
from airflow_provider_rayllm.spec.access import Secrets
from airflow_provider_rayllm.triggers import DataclassTrigger


@dataclass(eq=False)
class RayJobTrigger(DataclassTrigger):
    """Fires when the job has ended or must be submitted again.

    It has no ``cleanup``, because the job must outlive a triggerer that restarts.
    """

    connections: dict[str, str]
    watch: dict[str, Any]
    poll_interval: float

    async def _wait_for_event(self) -> dict[str, Any]:
        watch = JobWatch.model_validate(self.watch)
        progress, secrets = ProgressLines(lambda line: self.log.info("%s", line)), await self._secrets()
        self.log.info("Following Ray job %s. Its log is shown from the start.", watch.submission_id)
        with await self._connect() as api:
            while True:
                poll = await asyncio.to_thread(watch.poll, api)
                watch.redact(secrets)
                for line in poll.lines:
                    self.log.info("%s", secrets.redact(line))
                if poll.verdict != "wait":
                    break
                if progress.update(watch.status) and (instance := self.task_instance):
                    emit_progress(watch.status.summary, instance.dag_id, instance.task_id)
                await asyncio.sleep(watch.seconds_to_next_poll(self.poll_interval))
        return {"verdict": poll.verdict, "watch": watch.model_dump(mode="json", exclude={"cursor"})}

    async def on_kill(self) -> None:
        """Airflow 3.3 and later call this when a user clears or marks the task."""
        stopping = asyncio.ensure_future(self._stop_the_job())
        while not stopping.done():
            with suppress(asyncio.CancelledError):  # the triggerer cancels again each second, until this ends
                await asyncio.shield(stopping)

    async def _stop_the_job(self) -> None:
        watch = JobWatch.model_validate(self.watch)
        if await self._is_still_deferred():
            self.log.info("Another trigger follows Ray job %s now, so it goes on.", watch.submission_id)
            return
        with await self._connect() as api:
            lines = await asyncio.to_thread(watch.stop, api, "The task was cleared or marked", wait=0)
        self.log.info("%s", lines[-1])

    async def _connect(self) -> JobsApi:
        # On Airflow 3.1, the async lookup skips the triggerer's own variables and secrets backends.
        cluster = await sync_to_async(cluster_of)(self.connections["ray_conn_id"])
        return await asyncio.to_thread(JobsApi, cluster)

    async def _secrets(self) -> Secrets:
        """Only to keep them out of the log and XCom, should a library on the cluster print one."""
        try:
            return await sync_to_async(lambda: Connections.parse(self.connections).access().secrets)()
        except Exception as error:  # no reason to lose sight of a running job
            self.log.warning("Cannot read the job's connections, so only its driver masks secrets: %s", error)
            return Secrets()

    async def _is_still_deferred(self) -> bool:
        """A triggerer that missed its heartbeats is told to kill the triggers that another took over."""
        if (instance := self.task_instance) is None:
            return False
        try:
            return "deferred" in await sync_to_async(task_states)(
                instance.dag_id, instance.run_id, instance.task_id, instance.map_index
            )
        except Exception as error:
            self.log.warning("Cannot read the task's state, so the job is stopped: %s", error)
            return False
