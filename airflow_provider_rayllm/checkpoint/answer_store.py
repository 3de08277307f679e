"""A partition's paid answers, wherever they lie: in chunks, in its output files, or set aside."""

import logging
from collections.abc import Callable, Iterable, Iterator

import pyarrow as pa

from airflow_provider_rayllm.checkpoint.answers import (
    ROW,
    as_saved,
    with_bookkeeping,
    with_earlier_answers,
    worth_keeping,
)
from airflow_provider_rayllm.checkpoint.chunks import Chunks
from airflow_provider_rayllm.checkpoint.documents import Marker
from airflow_provider_rayllm.checkpoint.envelope import seal, unseal
from airflow_provider_rayllm.checkpoint.layout import Layout, staged_name
from airflow_provider_rayllm.checkpoint.output_state import take_inventory
from airflow_provider_rayllm.checkpoint.plan import Plan, PlannedFile, Shard, decode_schema
from airflow_provider_rayllm.errors import StorageError
from airflow_provider_rayllm.io.storage.paths import join, name_of
from airflow_provider_rayllm.io.storage.router import in_batches, map_calls
from airflow_provider_rayllm.io.storage.store import Store

log = logging.getLogger(__name__)

KEY_BYTES = 16
KEY = "rayllm.request"
"""The last column of answers that are apart from their rows: the key of each one's request."""
_KEYS_FILE = ".requests"
_ROWS_AT_ONCE, _BYTES_AT_ONCE = 20_000, 32 * 2**20


class AnswerStore:
    """It needs no fence: whatever is written under a shard's key is right for that key."""

    def __init__(self, storage: Store, layout: Layout, plan: Plan) -> None:
        """A `Plan.bare` will do for one shard's answers and keys, but not for the partition's."""
        self._storage, self._layout, self._plan = storage, layout, plan
        self.chunks = Chunks(storage, layout.chunks(plan.spec.checkpoint_config.path))
        self.replaced = Chunks(storage, join(layout.checkpoints, "replaced"), "answers")
        self.schema = decode_schema(plan.answer_schema)

    def saved(self, key: str) -> pa.Table:
        """What the chunks under ``key`` hold."""
        return self.chunks.read(key, with_bookkeeping(self.schema))

    def answers(self, shard: Shard, marker: Marker | None) -> pa.Table:
        """As in a chunk, whether the shard is published or not."""
        if marker is None:
            saved = self.saved(shard.key)
            return with_earlier_answers(saved, self.saved(shard.cut_off_key)) if shard.max_tokens else saved
        name = staged_name(shard.key) if marker.is_staged else self._plan.part_name(shard)
        if (found := self._storage.read(path := join(self._layout.folder, name))) is None:
            raise StorageError(f"{path} went missing while it was read. Run the job again.")
        answers = self._plan.sink.answers(found[0], self.schema)
        return as_saved(answers, range(answers.num_rows))

    def write_keys(self, shard: Shard, keys: list[bytes]) -> None:
        """Those of each row's request, so that its answer can be found when the input has changed."""
        self._storage.write(join(self._layout.requests, shard.key + _KEYS_FILE), seal(b"".join(keys)))

    def keys(self, shard: Shard) -> list[bytes] | None:
        body = self.joined_keys(shard)
        return [body[at : at + KEY_BYTES] for at in range(0, len(body), KEY_BYTES)] if body else None

    def joined_keys(self, shard: Shard) -> bytes | None:
        found = self._storage.read(path := join(self._layout.requests, shard.key + _KEYS_FILE))
        return unseal(found[0], path) if found else None

    def unused_keys_files(self) -> list[str]:
        used = {shard.key + _KEYS_FILE for _, shard in self._plan.shards()}
        paths = (file.path for file in self._storage.list_folder(self._layout.requests).files)
        return [path for path in paths if path.endswith(_KEYS_FILE) and name_of(path) not in used]

    def reusable(
        self, files: Iterable[PlannedFile], keys_of_input: Callable[[PlannedFile, Shard], list[bytes] | None]
    ) -> Iterator[pa.Table]:
        """The answers to ``files`` that are `worth_keeping`, with their `KEY`."""
        done = take_inventory(self._storage, self._layout, self._plan).done

        def read(place: tuple[PlannedFile, Shard]) -> pa.Table | None:
            shard = place[1]
            if not (saved := worth_keeping(self.answers(shard, done.get(shard.number)))):
                return None
            if keys := self.keys(shard) or keys_of_input(*place):
                keyed = pa.array(keys, pa.binary()).take(saved[ROW])
                return saved.select(self.schema.names).append_column(KEY, keyed)
            path = join(self._layout.folder, self._plan.part_name(shard))
            log.warning(
                "%d answer(s) in %s cannot be reused: their file of requests is lost.", len(saved), path
            )
            return None

        shards = ((file, shard) for file in files if file.is_reusable for shard in file.shards)
        for batch in in_batches(shards, lambda place: weight_of(*place), 1):
            yield from filter(None, map_calls(read, batch))

    def set_aside(self, key: str, answers: Iterable[pa.Table]) -> bool:
        """Whether there were any. They count once a plan that names ``key`` is claimed."""
        any_were = False
        for batch in in_batches(filter(None, answers), lambda table: table.nbytes, _BYTES_AT_ONCE):
            self.replaced.write(key, pa.concat_tables(batch))
            any_were = True
        return any_were


def weight_of(file: PlannedFile, shard: Shard) -> float:
    """Its share of what may be in memory at once. Small shards go together, so that their calls overlap."""
    return max(shard.slice.rows / _ROWS_AT_ONCE, file.size / _BYTES_AT_ONCE)
