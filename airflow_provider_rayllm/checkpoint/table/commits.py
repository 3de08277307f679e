"""Commits each finished partition to ``output_table``, under its claim and before its ``_SUCCESS``.

A commit replaces the partition's rows, and records which output folder they came from, and which of its
files. So it can be repeated after any kill, and is skipped while the table has its rows.
"""

import pkgutil
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

import pyarrow as pa

from airflow_provider_rayllm.checkpoint.claim import Claim
from airflow_provider_rayllm.checkpoint.documents import Marker
from airflow_provider_rayllm.checkpoint.layout import Layout
from airflow_provider_rayllm.checkpoint.plan import Plan
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.io.tables import explained
from airflow_provider_rayllm.spec.tables import OutputTable

Finished = tuple[Claim, Mapping[int, Marker]]
Planned = tuple[Layout, Plan, Iterable[pa.Table]]
"""A plan with its input rows, as the output will have them."""

_COMMITS = {
    "delta": f"{__package__}.lake:LakeCommits",
    "iceberg": f"{__package__}.lake:LakeCommits",
    "postgres": f"{__package__}.postgres:PostgresCommits",
}


class TableCommits(Protocol):
    def holds(self, layout: Layout, plan: Plan, done: Mapping[int, Marker]) -> bool:
        """Whether the table has all of these files' rows, and none of an earlier commit."""

    def prepare(self, plans: Sequence[Planned], vector_sizes: Mapping[str, int]) -> None:
        """Refuse what could not be committed, and create the table, while nothing is paid for yet."""

    def commit(self, finished: Sequence[Finished]) -> None:
        """In one commit: all of them, or none."""


def open_commits(storage: Store, settings: OutputTable) -> TableCommits:
    with explained("open", settings.format, settings.name):
        commits: TableCommits = pkgutil.resolve_name(_COMMITS[settings.format])(storage, settings)
        return commits
