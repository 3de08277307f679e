"""A block's rows, and the keys that name them in every run. Stored checkpoints depend on these keys."""

from collections import Counter
from typing import Any

import pyarrow as pa

from airflow_provider_rayllm.io.columns import match_columns
from airflow_provider_rayllm.io.keys import content_key, short_hash
from airflow_provider_rayllm.io.storage.values import python_values


class RowKeys:
    def __init__(self, count_equal_rows: bool) -> None:
        self._seen = Counter[bytes]() if count_equal_rows else None

    def next(self, row: dict[str, Any]) -> bytes:
        """It always covers the content, so a row that changed under its id is answered again."""
        content = content_key(row)
        if self._seen is None:
            return content
        self._seen[content] += 1
        return short_hash(b"%b%d" % (content, self._seen[content]))


def rows_of(table: pa.Table, names: list[str]) -> list[dict[str, Any]]:
    real_names = match_columns(names, table.column_names)
    columns = [python_values(table[real]) for real in real_names.values()]
    return [dict(zip(real_names, values, strict=True)) for values in zip(*columns, strict=True)]
