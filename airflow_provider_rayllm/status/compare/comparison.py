"""Compares two runs."""

import json
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.status.answers.cells import NULL, plain
from airflow_provider_rayllm.status.answers.changes import (
    BY_REQUEST,
    ERROR,
    NO_PARTNER,
    Digester,
    KeyColumns,
    changes_between,
    input_columns,
    repeats_before,
    tolerance_for,
)
from airflow_provider_rayllm.status.answers.rows import Row, rows_at
from airflow_provider_rayllm.status.answers.run_answers import Answers
from airflow_provider_rayllm.status.answers.spread import kind_of
from airflow_provider_rayllm.status.compare.accuracy import Accuracy, accuracy_of
from airflow_provider_rayllm.status.compare.reading import Labels, Reading, read_run
from airflow_provider_rayllm.status.compare.result import (
    Answer,
    ChangedRow,
    Comparison,
    LabelChange,
    Setting,
    Side,
)
from airflow_provider_rayllm.status.compare.sides import OpenedRun, open_runs
from airflow_provider_rayllm.status.runs import cost_of

_MOST_LABEL_CHANGES = 1000


def compare(
    storage: Store,
    path_a: str,
    path_b: str | None,
    *,
    keys: Sequence[str] = (),
    column: str = "",
    labels: str | None = None,
    tolerance: float | None = None,
    gpu_hour_price: float | None = None,
    rows_shown: int = 10,
) -> Comparison:
    runs = open_runs(storage, path_a, path_b, column)
    a, b = (run.answers.of_column(column) for run in runs)
    by = _key_columns(a, b, keys)
    digesters = Digester.pair(a, b, by, null_matches=not keys)
    old, new = map(read_run, digesters, _labels(a, b, labels))
    warnings = [*runs[0].warnings, *runs[1].warnings]
    exploded = [one for one in (a, b) if one.held(f"{one.answer}_index")]
    if len(exploded) == 1 and "explode" in exploded[0].settings:
        warnings.append(
            f"Only {exploded[0].name} is exploded, so its first items are held against whole answers. Give "
            "both runs the same explode, which pays for no answer again."
        )
    for answers, reading, names in zip((a, b), (old, new), by, strict=True):
        warnings += _check_keys(answers, reading, names, must_be_unique=bool(keys))

    tolerance = max(map(tolerance_for, (a, b))) if tolerance is None else tolerance
    changes = changes_between(old.digest, new.digest, tolerance)
    in_b = np.flatnonzero(changes.partners != NO_PARTNER)
    in_a, changed = changes.partners[in_b], np.flatnonzero(changes.is_changed)
    if old.sizes and new.sizes and not len(in_b):
        way = "Check that both runs read the same input." if keys else "Match the rows by an id, with --key."
        if not a.asked:
            way = "Replaced answers match only if both runs made their prompts from the same columns."
        warnings.append(f"No row of A has a partner in B. {way}")

    def pairs(rows: np.ndarray, columns: Sequence[str] = ()) -> list[tuple[Row, Row]]:
        of_a, of_b = ([name for name in columns if one.held(name)] for one in (a, b))
        before = rows_at(a, old.sizes, changes.partners[rows].tolist(), of_a)
        return list(zip(before, rows_at(b, new.sizes, rows.tolist(), of_b), strict=True))

    # Any two hashes make one for the pair, as long as the order counts.
    kinds = old.digest.answers[changes.partners[changed]] * 3 + new.digest.answers[changed]
    label_changes = []
    if len(changed) and "labels" in (kind_of(a), kind_of(b)):
        _, firsts, counts = np.unique(kinds, return_index=True, return_counts=True)
        order = np.lexsort((firsts, -counts))[:_MOST_LABEL_CHANGES]
        for (before, after), count in zip(pairs(changed[firsts[order]]), counts[order], strict=True):
            label_changes.append(LabelChange(a=_as_label(before), b=_as_label(after), rows=count))
    shown = changed[np.argsort(repeats_before(kinds), kind="stable")[:rows_shown]]
    columns = [*keys, *b.telling_columns, *a.telling_columns, *filter(None, [labels])]
    columns = list(dict.fromkeys(b.held(name) or a.held(name) or name for name in columns))

    return Comparison(
        rows_compared=len(in_b),
        rows_changed=len(changed),
        only_in_a=sum(old.sizes) - len(in_a),
        only_in_b=sum(new.sizes) - len(in_b),
        agreement=1 - len(changed) / len(in_b) if len(in_b) else None,
        matched_by=[] if by == BY_REQUEST else list(by[1]),
        tolerance=tolerance,
        a=_side(runs[0], a, old, in_a, gpu_hour_price),
        b=_side(runs[1], b, new, in_b, gpu_hour_price),
        accuracy=_accuracy(labels, old, new, in_a, in_b, warnings) if labels and len(in_b) else None,
        label_changes=label_changes,
        changed_rows=[_changed_row(*pair) for pair in pairs(shown, columns)],
        settings=_different_settings(*runs),
        warnings=warnings,
    )


def _key_columns(a: Answers, b: Answers, keys: Sequence[str]) -> KeyColumns:
    if keys and not a.asked:
        raise ConfigError("Replaced answers are kept without their input, so they have no key. Remove --key.")
    # The rows that chunk and explode make of one share its key.
    indexes = {"chunk": "chunk_index", "explode": f"{b.answer}_index"} if keys else {}
    keys = [
        *keys,
        *(
            name
            for made_by, name in indexes.items()
            if name not in keys and all(made_by in one.settings and one.held(name) for one in (a, b))
        ),
    ]
    return (tuple(map(a.column, keys)), tuple(map(b.column, keys))) if keys else input_columns(a, b)


def _check_keys(answers: Answers, reading: Reading, names: Sequence[str], must_be_unique: bool) -> list[str]:
    keys = reading.digest.keys
    repeats = np.flatnonzero((repeats_before(keys) > 0) & (keys != NULL)) if must_be_unique else keys[:0]
    if len(repeats):
        (row,) = rows_at(answers, reading.sizes, [int(repeats[0])], names)
        example = ", ".join(f"{name}={cell!r:.100}" for name, cell in row.cells.items())
        raise ConfigError(
            f"{len(repeats):,} rows of {answers.name} repeat another's key, such as {example}. Give --key "
            "again for another column, such as a partition's, or leave it out to match rows by their input."
        )
    without = int((keys == NULL).sum())
    lacks = f"a null in {' or '.join(names)}" if must_be_unique else "lost the key of their request"
    return [f"{without:,} rows of {answers.name} have {lacks}, so they match nothing."] if without else []


def _labels(a: Answers, b: Answers, name: str | None) -> list[Labels | None]:
    if name is None:
        return [None, None]
    columns = [a.held(name), b.held(name) if a.held(name) else b.column(name)]
    types = [one.columns.field(column).type for one, column in zip((a, b), columns, strict=True) if column]
    kinds = {plain(pa.nulls(0, kind)).type for kind in (*types, a.value_type, b.value_type)}
    if any(map(pa.types.is_nested, kinds)):
        raise ConfigError(
            f"Accuracy takes one value in each row, and the answer or {name!r} holds several. Name a field "
            f"of the answer with --column, as in {b.answer}.label."
        )
    return [Labels(column, kinds) for column in columns]


def _accuracy(
    name: str, old: Reading, new: Reading, in_a: np.ndarray, in_b: np.ndarray, warnings: list[str]
) -> Accuracy:
    """One label judges both answers of a pair, and an error is a wrong answer."""
    of_a, of_b = old.labels[in_a], new.labels[in_b]
    truth = np.where(of_b == NULL, of_a, of_b)
    if not (has_one := truth != NULL).any():
        raise ConfigError(
            f"None of the {len(truth):,} compared rows has a value in {name!r}. Check --labels."
        )
    if differing := int(((of_a != truth) & (of_a != NULL)).sum()):
        warnings.append(f"{differing:,} rows have another {name} in A than in B. Those of B count for both.")
    are_right = (
        (one.guesses[rows] == truth) & (one.digest.answers[rows] != ERROR)
        for one, rows in ((old, in_a), (new, in_b))
    )
    return accuracy_of(name, *(one[has_one] for one in are_right))


def _side(run: OpenedRun, answers: Answers, reading: Reading, rows: np.ndarray, price: float | None) -> Side:
    read, written = int(reading.prompt_tokens[rows].sum()), int(reading.generated_tokens[rows].sum())
    return Side(
        output=answers.name,
        column=".".join(answers.value),
        rows=sum(reading.sizes),
        rows_failed=(reading.digest.answers == ERROR).sum(),
        prompt_tokens=reading.prompt_tokens.sum(),
        generated_tokens=reading.generated_tokens.sum(),
        compared_prompt_tokens=read,
        compared_generated_tokens=written,
        compared_cost=run.token_prices.of(read, written) if run.token_prices else None,
        gpu_hours=sum(one.summary.gpu_seconds for one in run.runs) / 3600 or None,
        cost=cost_of(run.runs, price) or None,
    )


def _as_label(row: Row) -> str:
    if row.error is not None:
        return "(error)"
    return "(null)" if (text := _text(row)) is None else text or "(empty)"


def _text(row: Row) -> str | None:
    return "\n".join(filter(None, [row.answer, row.tool_calls])) or row.answer


def _changed_row(old: Row, new: Row) -> ChangedRow:
    before, after = (Answer(answer=_text(one), error=one.error) for one in (old, new))
    return ChangedRow(input=old.cells | new.cells, a=before, b=after)


def _different_settings(a: OpenedRun, b: OpenedRun) -> dict[str, Setting]:
    old, new = a.answers.settings, b.answers.settings
    found = {
        name: Setting(a=old.get(name), b=new.get(name))
        for name in sorted({*old, *new})
        if json.dumps(old.get(name), sort_keys=True) != json.dumps(new.get(name), sort_keys=True)
    }
    if "model" in found and a.model and a.model != b.model:  # under one name, the fingerprints say more
        found["model"] = Setting(a=a.model, b=b.model)
    return found
