"""The partitions that come before one: the days before it, or else its neighbours by name."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from airflow_provider_rayllm.errors import RayLLMError
from airflow_provider_rayllm.io.partitions import day_of, natural_order
from airflow_provider_rayllm.io.storage.paths import is_remote, name_of
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.status.partitions import PartitionStatus, read_partition

_FOLDERS_TRIED = 10


def partitions_before(storage: Store, partition: PartitionStatus) -> Iterator[PartitionStatus]:
    """The nearest first, each with written rows, and named by what tells it from ``partition``.

    Above the job's output_path only a date may differ, since a daily job writes each day to its own path,
    while any other neighbour may be someone else's.
    """
    steps = partition.layout.folder.split("/")
    own = range(len(steps) - len(partition.name.split("/")), len(steps)) if partition.name else range(0)
    values = [step.rpartition("=")[2] for step in steps]
    top = 3 if is_remote(partition.layout.folder) else 2  # below the bucket, or the disk's root
    dates = [at for at in range(top, len(steps)) if day_of({"": values[at]}, "")]
    varying = {*dates[-1:], *(at for at in own if values[at].isdigit() or at in dates)} or {*own[-1:]}

    def below(path: list[str], is_on_our_path: bool) -> Iterator[list[str]]:
        if (at := len(path)) == len(steps):
            yield from () if is_on_our_path else [path]
            return
        names = map(name_of, storage.list_folder("/".join(path)).folders) if at in varying else [steps[at]]
        alike = (name for name in names if _shape(name, at in own) == _shape(steps[at], at in own))
        for name in sorted(alike, key=natural_order, reverse=True):
            if not is_on_our_path or natural_order(name) <= natural_order(steps[at]):
                yield from below([*path, name], is_on_our_path and name == steps[at])

    if not varying:
        return
    first = min(own.start if own else len(steps), *varying)
    with suppress(RayLLMError):  # the task's rights may end at its own path
        for path in islice(below(steps[:first], True), _FOLDERS_TRIED):
            found = read_partition(storage, "/".join(path[:first]), "/".join(path[first:]))
            if found.progress.rows_published:
                yield found


def _shape(name: str, is_a_partition: bool) -> str:
    return name.partition("=")[0] if is_a_partition else re.sub(r"\d", "0", name)
