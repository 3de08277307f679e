"""How large a file may be, and how much of one is held in memory."""

from typing import NamedTuple

from airflow_provider_rayllm.errors import RowError

HELD_WHOLE_BYTES = 32 * 2**20


class SizeLimit(NamedTuple):
    setting: str
    most_bytes: int

    def check(self, size: int) -> None:
        if size > self.most_bytes:
            raise RowError(f"it is larger than {self.setting} ({self.most_bytes})")
