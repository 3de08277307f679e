"""A partition's paid answers, wherever they lie: in chunks, in its output files, or set aside."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_rayllm.checkpoint.answers import (
    ROW,
    are_by_proxy,
    are_skipped,
    as_saved,
    with_bookkeeping,
    with_earlier_answers,
    worth_keeping,
)
from airflow_provider_rayllm.checkpoint.chunks import Chunks
from airflow_provider_rayllm.checkpoint.documents import Marker
from airflow_provider_rayllm.checkpoint.earlier import Earlier, earlier_cells
from airflow_provider_rayllm.checkpoint.envelope import seal, unseal
from airflow_provider_rayllm.checkpoint.layout import Layout, staged_name
from airflow_provider_rayllm.checkpoint.output_state import take_inventory
from airflow_provider_rayllm.checkpoint.plan import Plan, PlannedFile, Shard, decode_schema
from airflow_provider_rayllm.errors import StorageError
from airflow_provider_rayllm.io.storage.paths import join, name_of
from airflow_provider_rayllm.io.storage.router import in_batches, map_calls
from airflow_provider_rayllm.io.storage.store import ABSENT, Store, WriteConflictError

log = logging.getLogger(__name__)

KEY_BYTES = 16
KEY = "rayllm.request"
"""The last column of answers that are apart from their rows: the key of each one's request."""
NOT_YET_ASKED = bytes(KEY_BYTES)
_BASIS = "rayllm.basis"
_KEYS_FILE = ".requests"
_ROWS_AT_ONCE, _BYTES_AT_ONCE = 20_000, 32 * 2**20


class AnswerStore:
    """It needs no fence: whatever is written under a shard's key is right for that key."""

    def __init__(self, storage: Store, layout: Layout, plan: Plan) -> None:
        """A `Plan.bare` will do for one shard's answers and keys, but not for the partition's."""
        self.storage, self.layout, self.plan = storage, layout, plan
        self.chunks = Chunks(storage, layout.chunks(plan.spec.checkpoint_config.path))
        self.replaced = Chunks(storage, join(layout.checkpoints, "replaced"), "answers")
        self.schema, self.steps = decode_schema(plan.answer_schema), plan.steps

    def of(self, shard: Shard, marker: Marker | None = None) -> "ShardAnswers":
        """Without a ``marker``, those in its chunks."""
        return ShardAnswers(self, shard, marker)

    def unused_keys_files(self) -> list[str]:
        used = {key + _KEYS_FILE for key in self.plan.step_keys()}
        paths = (file.path for file in self.storage.list_folder(self.layout.requests).files)
        return [path for path in paths if path.endswith(_KEYS_FILE) and name_of(path) not in used]

    def reusable(
        self,
        step: int,
        files: Iterable[PlannedFile],
        keys_of_input: Callable[[PlannedFile, Shard], list[bytes] | None],
    ) -> Iterator[pa.Table]:
        """A step's answers to ``files`` that are `worth_keeping`, with their `KEY`. None is a proxy's."""
        done = take_inventory(self.storage, self.layout, self.plan).done

        def read(place: tuple[PlannedFile, Shard]) -> pa.Table | None:
            shard = place[1]
            stored = self.of(shard, done.get(shard.number))
            saved = worth_keeping(stored.answers(step))
            if not (saved := saved.filter(pc.invert(pc.or_(are_skipped(saved), are_by_proxy(saved))))):
                return None
            if keys := stored.keys(step) or keys_of_input(*place):
                keyed = pa.array(keys, pa.binary()).take(saved[ROW])
                answers = saved.select(self.steps[step].schema.names).append_column(KEY, keyed)
                return answers.filter(pc.not_equal(keyed, NOT_YET_ASKED))
            path = join(self.layout.folder, self.plan.part_name(shard))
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


class ShardAnswers:
    """One shard's answers by their steps' numbers, as they are when each is first read.

    An answer that is made from earlier ones is saved with their hash, its basis, and counts only while they
    are the same. So a row never mixes a label with a summary of the label that it had before.
    """

    def __init__(self, store: AnswerStore, shard: Shard, marker: Marker | None) -> None:
        self._store, self._shard, self._marker = store, shard, marker
        self._saved, self._answers = dict[int, pa.Table](), dict[int, pa.Table]()
        self._earlier, self._bases = dict[int, list[Earlier | None]](), dict[int, list[bytes]]()

    def saved(self, step: int) -> pa.Table:
        """What its chunks hold."""
        if step not in self._saved:
            self._saved[step] = self._read(self._shard.key_of(step), step)
        return self._saved[step]

    def answers(self, step: int) -> pa.Table:
        """As in a chunk, whether the shard is published or not."""
        if step not in self._answers:
            if self._marker:
                found = self._published(self._store.steps[step].schema, self._marker)
                found = as_saved(found, range(found.num_rows))
            elif self._shard.max_tokens:
                earlier = self._read(self._shard.cut_off_key(step), step)
                found = with_earlier_answers(self.saved(step), earlier)
            else:
                found = self.saved(step)
            self._answers[step] = found
        return self._answers[step]

    def _published(self, schema: pa.Schema, marker: Marker) -> pa.Table:
        sink, explosion = self._store.plan.sink, self._store.plan.explosion
        if explosion is None:
            return sink.answers(self._file, schema)
        return explosion.undo(sink.answers(self._file, explosion.written(schema)), schema, marker.empty_lists)

    @cached_property
    def _file(self) -> bytes:
        store, shard = self._store, self._shard
        name = (
            staged_name(shard.key) if self._marker and self._marker.is_staged else store.plan.part_name(shard)
        )
        if (found := store.storage.read(path := join(store.layout.folder, name))) is None:
            raise StorageError(f"{path} went missing while it was read. Run the job again.")
        return found[0]

    def _read(self, key: str, step: int) -> pa.Table:
        schema, bases = with_bookkeeping(self._store.steps[step].schema), self.bases(step)
        if not bases:
            return self._store.chunks.read(key, schema)
        present = pa.array(bases, pa.binary())

        def usable(chunk: pa.Table) -> pa.Table:
            return chunk.filter(pc.equal(chunk[_BASIS], present.take(chunk[ROW]))).drop_columns(_BASIS)

        return self._store.chunks.read(key, schema, usable)

    def uses(self, step: int) -> dict[str, int]:
        return self._store.steps[step].uses

    def earlier(self, step: int) -> list[Earlier | None]:
        """For each row, what the step uses of earlier ones. ``None`` until those are all answered."""
        if step not in self._earlier:
            answers = {one: self.answers(one) for one in self.uses(step).values()}
            self._earlier[step] = earlier_cells(self.uses(step), answers, self._shard.rows)
        return self._earlier[step]

    def bases(self, step: int) -> list[bytes]:
        """Empty for a step that uses no other."""
        if step not in self._bases:
            rows = self.earlier(step) if self.uses(step) else ()
            self._bases[step] = [one.basis if one else NOT_YET_ASKED for one in rows]
        return self._bases[step]

    def write(
        self, step: int, answers: pa.Table, bases: Sequence[bytes] | None = None, key: str = ""
    ) -> None:
        """As a chunk. ``bases`` are those of its rows, if they may not be the present ones."""
        if self.uses(step):
            known = self.bases(step) if bases is None else ()
            bases = bases or [known[row] for row in answers[ROW].to_pylist()]
            answers = answers.append_column(_BASIS, pa.array(bases, pa.binary()))
        self._store.chunks.write(key or self._shard.key_of(step), answers)

    def write_keys(self, step: int, keys: list[bytes], key: str = "") -> None:
        """Those of each row's request, so that its answer can be found when the input has changed."""
        self._store.storage.write(self._keys_path(step, key), self._sealed(step, keys))

    def change_keys(self, step: int, change: Callable[[list[bytes] | None], list[bytes]]) -> None:
        """From the stored ones, and without undoing what another worker changes meanwhile."""
        storage, path = self._store.storage, self._keys_path(step)
        while True:
            data, version = storage.read(path) or (b"", ABSENT)
            stored = self._keys_in(step, unseal(data, path) if data else None)
            if (keys := change(stored)) == (stored or []):
                return
            with suppress(WriteConflictError):
                storage.write(path, self._sealed(step, keys), version)
                return

    def _sealed(self, step: int, keys: list[bytes]) -> bytes:
        return seal(b"".join([*keys, *self.bases(step)]))

    def joined_keys(self, step: int) -> bytes | None:
        """As stored: one for each row, and then the bases, if any."""
        found = self._store.storage.read(path := self._keys_path(step))
        return unseal(found[0], path) if found else None

    def keys(self, step: int) -> list[bytes] | None:
        return self._keys_in(step, self.joined_keys(step))

    def _keys_in(self, step: int, body: bytes | None) -> list[bytes] | None:
        if not body:
            return None
        keys = [body[at : at + KEY_BYTES] for at in range(0, len(body), KEY_BYTES)]
        if not (bases := self.bases(step)):
            return keys
        rows = zip(keys[: len(bases)], keys[len(bases) :], bases, strict=True)
        return [key if basis == present else NOT_YET_ASKED for key, basis, present in rows]

    def _keys_path(self, step: int, key: str = "") -> str:
        return join(self._store.layout.requests, (key or self._shard.key_of(step)) + _KEYS_FILE)


def weight_of(file: PlannedFile, shard: Shard) -> float:
    """Its share of what may be in memory at once. Small shards go together, so that their calls overlap."""
    return max(max(shard.slice.rows, shard.rows) / _ROWS_AT_ONCE, file.size / _BYTES_AT_ONCE)
