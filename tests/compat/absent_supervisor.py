"""A pytest plugin for Airflow 3.1.0, which looks up no connection without a task's supervisor to ask."""

import pytest
from airflow.sdk.exceptions import ErrorType
from airflow.sdk.execution_time import task_runner
from airflow.sdk.execution_time.comms import ErrorResponse


class SupervisorThatKnowsNothing:
    def send(self, msg):
        return ErrorResponse(error=ErrorType.CONNECTION_NOT_FOUND)

    async def asend(self, msg):
        return self.send(msg)


@pytest.fixture(autouse=True)
def _supervisor(monkeypatch):
    monkeypatch.setattr(task_runner, "SUPERVISOR_COMMS", SupervisorThatKnowsNothing(), raising=False)
