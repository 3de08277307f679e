"""A preview parses the first documents on this machine, into bundles that go when it ends."""

from dataclasses import replace
from tempfile import TemporaryDirectory

from airflow_provider_rayllm.io.sources.contract import InputFile, InputPartition
from airflow_provider_rayllm.io.sources.documents.packing import Batch, Item
from airflow_provider_rayllm.io.sources.documents.parsing.pool import require_libraries
from airflow_provider_rayllm.io.storage.paths import name_of
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.planner.documents.bundling import pack_here
from airflow_provider_rayllm.spec.inputs import InputOptions

_LEAST_FILES = 20


class FirstDocuments:
    def __init__(
        self, storage: Store, options: InputOptions, listed: list[InputPartition], rows: int | None
    ) -> None:
        """Each file gives at least one of the ``rows`` that are shown."""
        require_libraries(options)
        self._folder, total = TemporaryDirectory(), sum(len(one.files) for one in listed)
        self.count = room = total if rows is None else min(max(rows, _LEAST_FILES), total)
        self.partitions = list[InputPartition]()
        for partition in listed:
            items = [Item.of(file, partition) for file in partition.files[:room]]
            room -= len(items)
            paths = pack_here(storage, Batch(self._folder.name, options, items, len(items)))
            files = [InputFile(info, name_of(info.path)) for info in map(storage.stat, paths) if info]
            self.partitions.append(replace(partition, files=files))
        self.warning = (
            f"Only the first {self.count:,} of {total:,} files were read, and all counts are of those."
            if self.count < total
            else None
        )
