"""Lets partitions that end side by side share a commit, since each commit makes a table's next one dearer."""

import logging
import threading
from collections.abc import Mapping

from airflow_provider_rayllm.checkpoint.claim import Claim
from airflow_provider_rayllm.checkpoint.documents import Marker
from airflow_provider_rayllm.checkpoint.table.commits import Finished, open_commits
from airflow_provider_rayllm.errors import RayLLMError
from airflow_provider_rayllm.spec.tables import OutputTable

log = logging.getLogger(__name__)

# A writer holds an open file for each partition in memory.
_SHARED_BYTES = 64 * 2**20


class CommitQueue:
    def __init__(self) -> None:
        self._turn = threading.Lock()  # a table has one log
        self._waiting: dict[Claim, Mapping[int, Marker]] = {}
        self._committed: set[Claim] = set()

    def commit(self, claim: Claim, done: Mapping[int, Marker]) -> None:
        """Returns once the partition is in its table, by its own turn or by another's."""
        self._waiting[claim] = done
        with self._turn:
            if claim in self._committed:
                return
            self._waiting.pop(claim, None)
            storage, table = claim.fence.storage, OutputTable.parse(claim.plan.spec.output_table)
            if others := self._take_along(claim, done):
                try:
                    open_commits(storage, table).commit([(claim, done), *others])
                    return self._committed.update(other for other, _ in others)
                except RayLLMError as error:  # it may be the fault of one alone
                    log.info("These partitions are committed one by one. %s", error)
            open_commits(storage, table).commit([(claim, done)])

    def _take_along(self, claim: Claim, done: Mapping[int, Marker]) -> list[Finished]:
        others: list[Finished] = []
        room = _SHARED_BYTES - _size(done)
        for other, markers in self._waiting.copy().items():
            if other.plan.spec.output_table == claim.plan.spec.output_table and _size(markers) <= room:
                room -= _size(markers)
                others.append((other, self._waiting.pop(other)))
        return others


def _size(done: Mapping[int, Marker]) -> int:
    return sum(marker.size for marker in done.values())
