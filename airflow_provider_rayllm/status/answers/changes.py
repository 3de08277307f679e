"""Which rows of two runs belong together, and which of those changed.

Each file is boiled down to a few numbers for each row, so memory does not grow with the length of texts.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_rayllm.checkpoint.answer_store import KEY
from airflow_provider_rayllm.status.answers import cells
from airflow_provider_rayllm.status.answers.cells import NULL, hashes_of, texts_of
from airflow_provider_rayllm.status.answers.files import AnswerFile
from airflow_provider_rayllm.status.answers.run_answers import Answers
from airflow_provider_rayllm.tasks import answers_with

NO_PARTNER = -1
ERROR = 2
"""In the place of the hash of an error row's answer. Two errors are equal, whatever they say."""
BY_REQUEST = (KEY,), (KEY,)
MODELS_NOISE = 0.01
"""A model's numbers vary with the batch that a row happened to be in."""
_SKETCH_SIZE = 16
_MIXER = np.int64(0x2545F4914F6CDD1D)

KeyColumns = tuple[tuple[str, ...], tuple[str, ...]]
"""What matches rows, as each of the two runs names it."""


def input_columns(a: Answers, b: Answers) -> KeyColumns:
    """What either run asked about and both hold. Without that, the stored keys of the requests must do."""
    holds_all = all(one.asked and all(map(one.held, one.asked)) for one in (a, b))
    if not (a.asked and b.asked) or (a.asked == b.asked and not holds_all):
        return BY_REQUEST
    names = [(a.held(name), b.held(name)) for name in dict.fromkeys([*a.asked, *b.asked])]
    if not any(a.held(one.asked[0]) and b.held(one.asked[0]) for one in (a, b)):  # it was renamed
        names.insert(0, (a.held(a.asked[0]), b.held(b.asked[0])))
        if not all(names[0]):
            return BY_REQUEST
    pairs = dict.fromkeys((in_a, in_b) for in_a, in_b in names if in_a and in_b)
    return tuple(pair[0] for pair in pairs), tuple(pair[1] for pair in pairs)


@dataclass(frozen=True)
class Digest:
    """Of consecutive rows."""

    keys: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    """`NULL` matches nothing."""
    answers: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    points: np.ndarray | None = None
    """A number, or a vector's sketch, for each row."""

    @staticmethod
    def joined(parts: Sequence["Digest"]) -> "Digest":
        parts = [one for one in parts if len(one.keys)] or [Digest()]
        points = [one.points for one in parts if one.points is not None]
        are_alike = len(points) == len(parts) and len({one.shape[1] for one in points}) == 1
        keys, answers = (
            np.concatenate([getattr(one, name) for one in parts]) for name in ("keys", "answers")
        )
        return Digest(keys, answers, np.concatenate(points) if are_alike else None)


@dataclass(frozen=True)
class Digester:
    answers: Answers
    key_columns: tuple[str, ...]
    as_text: bool
    """A struct must equal the other run's JSON text."""
    null_matches: bool = True

    @staticmethod
    def pair(a: Answers, b: Answers, by: KeyColumns, null_matches: bool = True) -> list["Digester"]:
        as_text = pa.types.is_struct(a.value_type) != pa.types.is_struct(b.value_type)
        return [Digester(one, keys, as_text, null_matches) for one, keys in zip((a, b), by, strict=True)]

    @property
    def columns(self) -> list[str]:
        return [*self.key_columns, self.answers.value[0], self.answers.error, self.answers.tool_calls]

    def of_file(self, file: AnswerFile) -> Digest:
        return Digest.joined(list(map(self.of_table, file.tables(self.columns))))

    def of_table(self, table: pa.Table) -> Digest:
        values, points = cells.plain(self.answers.values(table)), None
        if cells.is_a_vector(values.type):
            hashes, points = _of_vectors(values)
        else:
            is_json = self.answers.is_json_text
            hashes = hashes_of(texts_of(values, is_json) if self.as_text or is_json else values)
        calls = table[self.answers.tool_calls]
        if calls.null_count < len(calls) and self.answers.value == (self.answers.answer,):
            hashes = hashes + _of_calls(calls) * 4
        if cells.is_a_number(values.type):
            points = values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False).reshape(-1, 1)
        is_an_error = cells.as_mask(table[self.answers.error].is_valid())
        return Digest(self._keys(table), np.where(is_an_error, ERROR, hashes), points)

    def _keys(self, table: pa.Table) -> np.ndarray:
        if self.key_columns == (KEY,):
            return np.asarray(table[KEY].to_numpy())
        keys, lacks_a_part = np.ones(len(table), np.int64), np.zeros(len(table), bool)
        for name in self.key_columns:
            # An answer without items has no index, and still matches.
            is_the_index = "explode" in self.answers.settings and name == f"{self.answers.answer}_index"
            hashes = hashes_of(table[name].fill_null(0) if is_the_index else table[name])
            keys, lacks_a_part = keys * _MIXER + hashes, lacks_a_part | (hashes == NULL)
        return keys if self.null_matches else np.where(lacks_a_part, NULL, keys)


def _of_calls(calls: pa.ChunkedArray) -> np.ndarray:
    """Without their ids, which are another in each run."""
    lists = cells.plain(calls)
    names, arguments = (pc.struct_field(lists.flatten(), [part]) for part in ("name", "arguments"))
    each = hashes_of(names) * _MIXER + hashes_of(texts_of(arguments, is_json=True))
    hashes, lengths = np.zeros(len(lists), np.int64), pc.list_value_length(lists).fill_null(0).to_numpy()
    np.add.at(hashes, np.repeat(np.arange(len(lists)), lengths), each * each + each)
    return hashes


def _of_vectors(vectors: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """A hash of each, and a projection onto a few random directions, which roughly keeps distances."""
    hashes, sketches = (
        np.full(len(vectors), NULL, np.int64),
        np.zeros((len(vectors), _SKETCH_SIZE), np.float32),
    )
    sizes = pc.list_value_length(vectors).fill_null(0).to_numpy()
    for size in np.unique(sizes[sizes > 0]):
        rows = np.flatnonzero(sizes == size)
        matrix = vectors.take(rows).flatten().to_numpy(zero_copy_only=False).reshape(-1, size)
        hashes[rows] = [hash(one.tobytes()) | 1 for one in matrix]
        sketches[rows] = matrix @ _directions(int(size))
    return hashes, sketches


@lru_cache(maxsize=16)
def _directions(size: int) -> np.ndarray:
    """At right angles, so that short vectors keep their distances exactly."""
    turned, _ = np.linalg.qr(np.random.default_rng(size).normal(size=(max(size, _SKETCH_SIZE), _SKETCH_SIZE)))
    return np.asarray(turned[:size] * np.sqrt(max(size / _SKETCH_SIZE, 1)), np.float32)


@dataclass(frozen=True)
class Changes:
    """For each row of the later run."""

    partners: np.ndarray
    """Its position in the earlier run, or `NO_PARTNER`."""
    is_changed: np.ndarray


def changes_between(earlier: Digest, later: Digest, tolerance: float) -> Changes:
    """Rows with equal keys pair up in order. Points are equal within ``tolerance`` of their size."""
    wanted, known = (
        pa.array(one.keys + repeats_before(one.keys) * _MIXER, mask=one.keys == NULL)
        for one in (later, earlier)
    )
    partners = pc.index_in(wanted, value_set=known, skip_nulls=True).fill_null(NO_PARTNER).to_numpy()
    rows = np.flatnonzero(partners != NO_PARTNER)
    before, after = earlier.answers[partners[rows]], later.answers[rows]
    is_changed = np.zeros(len(partners), bool)
    is_changed[rows] = before != after
    if tolerance and earlier.points is not None and later.points is not None:
        are_values = ~(np.isin(before, (NULL, ERROR)) | np.isin(after, (NULL, ERROR)))
        doubtful = rows[(before != after) & are_values & (earlier.points.shape[1] == later.points.shape[1])]
        for some in np.array_split(doubtful, 16) if len(doubtful) else ():
            old, new = earlier.points[partners[some]], later.points[some]
            distance, *sizes = (np.linalg.norm(one, axis=1) for one in (new - old, old, new))
            is_changed[some] = ~(distance <= tolerance * np.maximum(*sizes))
    return Changes(partners, is_changed)


def tolerance_for(answers: Answers) -> float:
    return MODELS_NOISE if answers_with(answers.settings.get("task")) == "numbers" else 0


def repeats_before(keys: np.ndarray) -> np.ndarray:
    """For each key, how many equal ones come before it."""
    counts, ordered = np.zeros(len(keys), np.int64), np.sort(keys)
    if (ordered[1:] == ordered[:-1]).any():
        counts[np.argsort(keys, kind="stable")] = np.arange(len(keys)) - np.searchsorted(ordered, ordered)
    return counts
