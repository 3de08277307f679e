"""Serves each task's report from Airflow's API server."""

from __future__ import annotations

from typing import TYPE_CHECKING

from airflow.providers.common.compat.sdk import AirflowPlugin

if TYPE_CHECKING:
    from starlette.types import Receive, Scope, Send

__all__ = ["RayLLMPlugin"]


class _AppOnFirstRequest:
    """Every Airflow process loads every plugin, but only the API server should pay for FastAPI."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        from airflow_provider_rayllm.plugin.app import app

        await app(scope, receive, send)


class RayLLMPlugin(AirflowPlugin):
    name = "rayllm"
    fastapi_apps = [{"app": _AppOnFirstRequest(), "url_prefix": "/rayllm", "name": "rayllm report"}]  # noqa: RUF012
