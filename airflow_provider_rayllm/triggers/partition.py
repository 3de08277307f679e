"""Watches a partition while its sensor is deferred."""

import asyncio
import time
from dataclasses import dataclass
from typing import Any

from asgiref.sync import sync_to_async

from airflow_provider_rayllm.errors import RayLLMError
from airflow_provider_rayllm.hooks._connections import StoreConnections
from airflow_provider_rayllm.hooks._task_states import task_states, task_tries
from airflow_provider_rayllm.status.readiness import PartitionWait, ProducerTry
from airflow_provider_rayllm.triggers import DataclassTrigger


@dataclass(eq=False)
class PartitionTrigger(DataclassTrigger):
    """Fires when there is something to decide: an outcome, an error or the deadline. The sensor decides."""

    wait: dict[str, Any]
    aws_conn_id: str | None
    dag_id: str
    run_id: str
    poke_interval: float
    deadline: float
    gcp_conn_id: str | None = None
    azure_conn_id: str | None = None

    async def _wait_for_event(self) -> dict[str, Any]:
        try:
            await self._watch()
        except RayLLMError as error:
            # Keys may have expired. The task fetches new ones, and fails if it meets the error too.
            self.log.warning("%s", error)
        return {"deadline": self.deadline}

    async def _watch(self) -> None:
        wait, storage, last_message = PartitionWait(**self.wait), None, None
        stores = StoreConnections(**{name: getattr(self, name) for name in StoreConnections.model_fields})
        producer, loop = (self.dag_id, self.run_id, wait.producer_task_id), asyncio.get_running_loop()

        def read_tries() -> list[ProducerTry]:
            return asyncio.run_coroutine_threadsafe(sync_to_async(task_tries)(*producer), loop).result()

        while (seconds_left := self.deadline - time.time()) > 0:
            await asyncio.sleep(min(self.poke_interval, seconds_left))
            # These, and read_tries, call the triggerer's supervisor, which works only from asgiref's threads.
            storage = storage or await sync_to_async(stores.storage)()
            states = await sync_to_async(task_states)(*producer)
            verdict = await asyncio.to_thread(wait.check, storage, states, read_tries)
            if verdict.outcome != "wait":
                return
            if verdict.message != last_message:
                self.log.info("%s", last_message := verdict.message)
