"""One pass over a run's files, which keeps a few numbers for each row."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_rayllm.checks.accuracy import comparable
from airflow_provider_rayllm.status.answers.cells import NULL, as_mask, hashes_of, plain, texts_of
from airflow_provider_rayllm.status.answers.changes import Digest, Digester
from airflow_provider_rayllm.status.answers.files import FILES_AT_ONCE, AnswerFile


@dataclass(frozen=True)
class Labels:
    column: str | None
    """``None`` if only the other run holds them."""
    kinds: set[pa.DataType]
    """Of the labels, and of both runs' answers."""


@dataclass(frozen=True)
class Reading:
    digest: Digest
    sizes: list[int]
    """The rows of each file."""
    prompt_tokens: np.ndarray
    generated_tokens: np.ndarray
    labels: np.ndarray
    """Hashes, if there is a column of labels."""
    guesses: np.ndarray
    """The answers, hashed as the labels are."""


def read_run(digester: Digester, labels: Labels | None) -> Reading:
    answers = digester.answers
    tokens = [f"{answers.answer}_{kind}_tokens" for kind in ("prompt", "generated")]
    names = [*digester.columns, *tokens, *([labels.column] if labels and labels.column else [])]

    def of_table(table: pa.Table) -> tuple[Digest, list[np.ndarray]]:
        counts = [table[name].cast(pa.int32()).fill_null(0).to_numpy() for name in tokens]
        hashes = [np.zeros(0, np.int64)] * 2
        if labels:
            given = table[labels.column] if labels.column else pa.nulls(len(table), pa.string())
            guesses = comparable(plain(answers.values(table)), labels.kinds)
            hashes = [_as_labels(plain(given), labels.kinds), hashes_of(guesses)]
        return digester.of_table(table), [*counts, *hashes]

    def of_file(file: AnswerFile) -> list[tuple[Digest, list[np.ndarray]]]:
        return list(map(of_table, file.tables(names)))

    with ThreadPoolExecutor(FILES_AT_ONCE) as pool:
        files = list(pool.map(of_file, answers.files))
    parts = [part for file in files for part in file]
    columns = (np.concatenate([np.zeros(0, np.int32), *(one[at] for _, one in parts)]) for at in range(4))
    sizes = [sum(len(digest.keys) for digest, _ in file) for file in files]
    return Reading(Digest.joined([digest for digest, _ in parts]), sizes, *columns)


def _as_labels(cells: pa.Array, kinds: set[pa.DataType]) -> np.ndarray:
    """As for an `AccuracyCheck`: a blank cell is no label, and one that is no number equals no number."""
    is_blank = ~as_mask(pc.not_equal(pc.utf8_trim_whitespace(texts_of(cells)), ""))
    return np.where(is_blank, NULL, hashes_of(comparable(cells, kinds)) | 1)
