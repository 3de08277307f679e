"""``explode``: an answer's rows in an output file, and the answer back from those rows."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

from airflow_provider_rayllm.checkpoint.answers import are_empty
from airflow_provider_rayllm.checkpoint.documents import Totals
from airflow_provider_rayllm.io.storage.values import repeated_rows

Parse = Callable[[str, pa.DataType], Any]
"""A sample's text as the value of the typed column."""


class Explosion(BaseModel):
    """Only output files have these rows. Chunks, keys and counts go by the row that was asked."""

    answer: str
    path: list[str]
    """The column with the list, and the field if that is a struct."""

    @property
    def index(self) -> str:
        return f"{self.answer}_index"

    @property
    def _is_of_samples(self) -> bool:
        return self.path == [f"{self.answer}_choices"]

    def typed_samples(self, names: Sequence[str]) -> str | None:
        """The column that gets each sample's typed value, if there is one."""
        typed = self.answer if f"{self.answer}_text" in names else f"{self.answer}_parsed"
        return typed if self._is_of_samples and typed in names else None

    def written(self, answers: pa.Schema) -> pa.Schema:
        """Of any steps' columns, which need not be the exploded one's."""
        if self.path[0] not in answers.names:
            return answers.append(pa.field(self.index, pa.int32()))
        return self.apply(answers.empty_table(), lambda text, kind: None)[0].schema

    def empty_lists(self, answers: pa.Table) -> list[int]:
        return list(pc.indices_nonzero(pc.equal(pc.list_value_length(self._lists(answers)), 0)).to_pylist())

    def count(self, exploded: pa.Table, parents: np.ndarray, totals: Totals) -> None:
        """Adds what only the written rows tell."""
        own = [self.answer, *(name for name in exploded.column_names if name != self.answer)]
        empty = len(np.unique(parents[are_empty(exploded.select(own)).to_numpy()]))
        totals.exploded, totals.of(self.answer).empty = len(parents), empty
        totals.empty = max(totals.empty, empty)

    def _lists(self, answers: pa.Table) -> pa.Array:
        column = answers[self.path[0]].combine_chunks()
        return pc.struct_field(column, self.path[1:]) if self.path[1:] else column

    def apply(self, answers: pa.Table, parse: Parse) -> tuple[pa.Table, np.ndarray]:
        """With the number of each new row's answer. One without items keeps a row, whose index is null."""
        lists = self._lists(answers)
        lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
        parents = np.repeat(np.arange(len(lists)), np.maximum(lengths, 1))
        index, is_bare = np.arange(len(parents)) - np.searchsorted(parents, parents), lengths[parents] == 0
        items = lists.flatten().take(pa.array(np.cumsum(~is_bare) - 1, mask=is_bare))
        without_lists = self._with(answers, pa.nulls(len(answers)))
        table, is_first = repeated_rows(without_lists, parents), pa.array(index == 0)
        for name in _token_columns(answers.column_names):  # so that their sums stay what was paid for
            table = _set(table, name, pc.multiply(table[name], is_first.cast(pa.int32())))
        table = (
            self._as_samples(table, items, index, parse) if self._is_of_samples else self._with(table, items)
        )
        return table.append_column(self.index, pa.array(index, pa.int32(), mask=is_bare)), parents

    def _as_samples(self, table: pa.Table, choices: pa.Array, index: np.ndarray, parse: Parse) -> pa.Table:
        """The answer's columns have the first sample already."""
        table, is_first = table.drop_columns(self.path[0]), index == 0
        own = np.where(is_first, np.arange(len(table)), len(table) + np.arange(len(table)))

        def with_the_others(name: str, cells: pa.Array) -> pa.Table:
            return _set(table, name, pa.chunked_array([*table[name].chunks, cells]).take(own))

        for field, name in self._columns_of(choices.type, table.column_names).items():
            cells = pc.struct_field(choices, field)
            if field == "generated_tokens":  # the first row has those of all
                others, rest = cells.fill_null(0).to_numpy() * ~is_first, np.zeros(len(table), np.int32)
                np.add.at(rest, np.arange(len(table)) - index, others)
                table = _set(table, name, pc.subtract(table[name], pa.array(rest)))
            table = with_the_others(name, cells)
        if typed := self.typed_samples(table.column_names):
            # The first may be null without an error: as JSON's null, or because it calls a tool.
            is_good = pc.or_(table[typed].is_valid(), table[f"{self.answer}_error"].is_null())
            kind, is_wanted = table[typed].type, is_good.to_numpy() & ~is_first
            texts = zip(pc.struct_field(choices, "text").to_pylist(), is_wanted, strict=True)
            table = with_the_others(
                typed, pa.array([parse(one, kind) if ok else None for one, ok in texts], kind)
            )
        return table

    def undo(self, table: pa.Table, schema: pa.Schema, empty_lists: Sequence[int]) -> pa.Table:
        """One step's answers. ``empty_lists`` tells those from the null ones."""
        firsts = np.flatnonzero(are_first(table[self.index]))
        answers = table.take(firsts)
        if self.path[0] in schema.names:
            has_an_item = table[self.index].is_valid().to_numpy()
            is_null = ~has_an_item[firsts]
            is_null[list(empty_lists)] = False
            if self._is_of_samples:
                kind = schema.field(self.path[0]).type.value_type
                parts = (
                    table[name].combine_chunks() for name in self._columns_of(kind, schema.names).values()
                )
                items = pa.StructArray.from_arrays(list(parts), fields=list(kind))
                tokens = table[name := f"{self.answer}_generated_tokens"]
                sums = np.add.reduceat(tokens.fill_null(0).to_numpy(), firsts)
                answers = _set(answers, name, pc.if_else(is_null, answers[name], sums))
                answers = answers.append_column(self.path[0], pa.nulls(len(answers)))
            else:
                items = self._lists(table)
            offsets = pa.array(np.append(0, np.cumsum(has_an_item))[[*firsts, len(table)]], pa.int32())
            lists = pa.ListArray.from_arrays(offsets, items.filter(has_an_item), mask=pa.array(is_null))
            answers = self._with(answers, lists)
        return answers.select(schema.names).cast(schema)

    def _columns_of(self, choice: pa.DataType, names: Sequence[str]) -> dict[str, str]:
        """For each field of a sample."""
        columns = {field.name: f"{self.answer}_{field.name}" for field in choice}
        return columns if columns["text"] in names else columns | {"text": self.answer}

    def _with(self, table: pa.Table, cells: pa.Array) -> pa.Table:
        """In the place of the list."""
        if self.path[1:]:
            struct = table[self.path[0]].combine_chunks()
            fields = {one.name: struct.field(one.name) for one in struct.type} | {self.path[1]: cells}
            cells = pa.StructArray.from_arrays(list(fields.values()), list(fields), mask=struct.is_null())
        return _set(table, self.path[0], cells)


def are_first(index: pa.ChunkedArray) -> np.ndarray:
    """For each row of a file, whether an answer starts there."""
    return np.asarray(index.cast(pa.int32()).fill_null(0).to_numpy() == 0)


def _token_columns(names: Sequence[str]) -> list[str]:
    answers = [name for name in names if f"{name}_finish_reason" in names]
    return [f"{name}_{kind}_tokens" for name in answers for kind in ("prompt", "generated")]


def _set(table: pa.Table, name: str, cells: pa.Array | pa.ChunkedArray) -> pa.Table:
    return table.set_column(table.column_names.index(name), name, cells)
