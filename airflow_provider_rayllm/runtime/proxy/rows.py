"""What the driver reads and writes of one shard for a proxy. All of it runs on threads."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow.compute as pc

from airflow_provider_rayllm.checkpoint.answers import ROW, are_by_proxy, totals_of
from airflow_provider_rayllm.checkpoint.documents import Totals
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.planner.file_shard import FileShard
from airflow_provider_rayllm.planner.shard_keys import keys_of
from airflow_provider_rayllm.runtime.proxy.vectors import Vectors
from airflow_provider_rayllm.runtime.work import RowsMissingError
from airflow_provider_rayllm.spec.step import Step
from airflow_provider_rayllm.tasks.proxy.answers import label_numbers, proxy_answers
from airflow_provider_rayllm.tasks.proxy.classifier import NO_LABEL
from airflow_provider_rayllm.tasks.proxy.rule import Rule
from airflow_provider_rayllm.tasks.proxy.samples import candidates, short_keys


@dataclass(frozen=True)
class ProxyRows:
    storage: Store
    steps: tuple[Step, ...]
    number: int
    made_with: str

    def _vectors(self, shard: FileShard) -> Vectors:
        return Vectors(self.storage, shard, self.number, self.made_with)

    def candidates(self, shard: FileShard, index: int = 0) -> np.ndarray:
        """The rows that the model would be asked, but for those with images, which the proxy cannot see."""
        stored = shard.answers(self.storage)
        (rows,) = replace(shard, steps=(self.number,)).read_for(self.storage, self.steps, stored)
        found = keys_of(rows)
        if not (found.media or stored.joined_keys(self.number)):  # no worker may ever load this shard
            stored.write_keys(self.number, found.keys)
        asked = np.setdiff1d(
            range(len(rows.cells)), [*rows.errors, *rows.skipped, *rows.waiting, *found.media]
        )
        file = shard.lasting_name
        places = np.fromiter(map(rows.number_in_the_file, asked), np.int64)
        is_open = ~np.isin(asked, stored.saved(self.number)[ROW].to_numpy())
        return candidates(index, file, asked, places, short_keys(found.keys)[asked], is_open)

    def count_vectors(self, shard: FileShard) -> int:
        return len(self._vectors(shard).saved_rows())

    def vectors_of(self, shard: FileShard, rows: np.ndarray) -> np.ndarray | None:
        return None if (vectors := self._vectors(shard).read()) is None else vectors[rows]

    def labels_of(self, shard: FileShard, rows: np.ndarray) -> np.ndarray:
        saved = shard.answers(self.storage).saved(self.number)
        saved = saved.filter(pc.invert(are_by_proxy(saved)))  # as those of a run that this one took over
        if not np.isin(rows, numbers := saved[ROW].to_numpy()).all():
            raise RowsMissingError(
                f"The checkpoint of sampled rows of {shard.file.path} is missing or damaged."
            )
        return np.asarray(label_numbers(self.steps[self.number], saved)[np.searchsorted(numbers, rows)])

    def answer(self, shard: FileShard, rule: Rule) -> Totals:
        """In one chunk, so that a shard has all of the proxy's labels or none."""
        if (vectors := self._vectors(shard).read()) is None:
            return Totals()
        found = self.candidates(shard)
        found = found[found["is_open"]]
        labels, stored = rule.labels_for(found["key"], vectors[found["row"]]), shard.answers(self.storage)
        if not (is_taken := labels != NO_LABEL).any():
            return Totals()
        schema = shard.plan.steps[self.number].schema
        table = proxy_answers(self.steps[self.number], schema, found["row"][is_taken], labels[is_taken])
        stored.write(self.number, table)
        self._vectors(shard).drop()
        return totals_of(table)
