"""Runs a row function as far as each row's first call, for the preview."""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from airflow_provider_rayllm.engines.protocol import Request
from airflow_provider_rayllm.errors import ConfigError, RowError
from airflow_provider_rayllm.spec.inference import InferenceSpec
from airflow_provider_rayllm.tasks.contract import Row
from airflow_provider_rayllm.tasks.row_function.calls import CallBuilder
from airflow_provider_rayllm.tasks.row_function.process import FunctionProcess

_NO_LIMIT = 2**31


async def first_calls(
    spec: InferenceSpec, rows: Sequence[Row], save_tokenizer: Callable[[str], bool] | None
) -> list[Request | RowError | None]:
    """``None`` for a row that makes no call."""
    assert spec.row_function
    builder, found = CallBuilder(spec), [asyncio.Future[Request | RowError | None]() for _ in rows]

    def receive(kind: str, number: int, *details: Any) -> None:
        if kind not in ("call", "done") or (first := found[number - 1]).done():
            return
        if kind == "done":
            return first.set_result(RowError(details[1]) if details[1] else None)
        try:
            first.set_result(builder.build(rows[number - 1], details[1], details[2], Counter()))
        except RowError as error:
            first.set_result(error)

    process = FunctionProcess(spec.row_function, receive, spec.runtime_env.get("env_vars"))
    try:
        await process.begin(_NO_LIMIT, spec.timeouts.row, save_tokenizer)
        for number, row in enumerate(rows, 1):
            process.send("row", number, row.cells)
        all_found = asyncio.gather(*found)
        both: list[asyncio.Future[Any]] = [all_found, process.ended]
        await asyncio.wait(both, return_when="FIRST_COMPLETED")
        if not all_found.done():
            raise ConfigError((await process.death()).cause)
        return all_found.result()
    finally:
        await process.close()
