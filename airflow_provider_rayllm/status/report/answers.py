"""What the report shows of the answers: in its own card, and on the pages that go through them."""

from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any
from urllib.parse import urlencode

import pyarrow as pa

from airflow_provider_rayllm.checkpoint.documents import Totals
from airflow_provider_rayllm.errors import ConfigError, StorageError, did_you_mean
from airflow_provider_rayllm.io.partitions import natural_order
from airflow_provider_rayllm.io.storage.router import map_calls
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.status.answers.deadline import Background, Deadline
from airflow_provider_rayllm.status.answers.earlier import partitions_before
from airflow_provider_rayllm.status.answers.finding import Found, find_rows
from airflow_provider_rayllm.status.answers.query import EARLIER_SHOWN, Only, Query, QueryError
from airflow_provider_rayllm.status.answers.run_answers import (
    Answers,
    answers_in,
    open_partition,
    replaced_by,
)
from airflow_provider_rayllm.status.answers.since import ChangesSince, changes_since
from airflow_provider_rayllm.status.answers.spread import Spread, spread_of
from airflow_provider_rayllm.status.partitions import PartitionStatus

_ROWS_ON_A_PAGE, _ROWS_IN_A_FILE, _ROWS_IN_THE_REPORT, _PAGES_BACK = 50, 25, 5, 20
_LISTED_IN_A_FILE: tuple[Only, ...] = ("all", "cut-off", "empty", "check", "changed", "replaced")
_OF_ONE_PARTITION = {"changed", "replaced"}
_SECONDS_FOR_A_PAGE, _SECONDS_FOR_A_CARD, _SECONDS_IN_A_FILE = 1, 0.6, 5
_SERVERS_WORK = Background()


@dataclass(frozen=True)
class Listing:
    query: Query
    found: Found
    since: ChangesSince | None = None
    share_compared: float | None = None
    """While the changes are still being worked out."""

    @property
    def is_cut_short(self) -> bool:
        return self.found.ran_out_of_time or self.share_compared is not None

    @property
    def previous(self) -> dict[str, Any] | None:
        """The changes to the query that give the page before."""
        if not self.query.start:
            return None
        back, _, start = self.query.back.rpartition(",")
        return {"start": int(start or 0), "back": back}

    @property
    def next(self) -> dict[str, Any] | None:
        if not self.found.next_start:
            return None
        trail = [*filter(None, self.query.back.split(",")), *[str(self.query.start)] * bool(self.found.rows)]
        return {"start": self.found.next_start, "back": ",".join(trail[-_PAGES_BACK:])}


@dataclass
class AnswersView:
    address: str | None
    """Of the live report. A file has none."""
    query: Query
    partitions: list[PartitionStatus]
    focus: PartitionStatus
    """The partition of the chart and the changes."""
    answers: Answers | None = None
    earlier: list[tuple[PartitionStatus, Answers]] = field(default_factory=list)
    replaced: Answers | None = None
    spread: Spread | None = None
    problem: str | None = None
    listings: list[Listing] = field(default_factory=list)
    is_unfinished: bool = False
    columns: list[str] = field(default_factory=list)
    """The names of ``output_columns``."""
    other_charts: list["AnswersView"] = field(default_factory=list)

    @property
    def shown(self) -> list[PartitionStatus]:
        if self.query.before:
            return [partition for partition, _ in self.earlier[self.query.before - 1 :][:1]]
        return [self.focus] if self.query.partition else self.partitions

    @property
    def totals(self) -> Totals:
        whole = Totals.sum(one.progress.totals for one in self.shown)
        return whole.of(self.answers.answer) if self.answers and self.query.column else whole

    @property
    def rows_total(self) -> int:
        return sum(one.progress.rows_in_the_end for one in self.shown)

    @property
    def rows_unwritten(self) -> int:
        return sum(one.progress.rows_total - one.progress.rows_published for one in self.shown)

    @property
    def checked(self) -> list[PartitionStatus]:
        """Those with a miss first."""
        return sorted((one for one in self.shown if one.check_results), key=lambda one: not _has_a_miss(one))

    @property
    def fields(self) -> list[str]:
        """The columns, and those of a structured answer. Each can be searched and charted alone."""
        if self.answers is None:
            return []
        names = []
        for name in self.columns or [self.answers.answer]:
            kind = self.answers.columns.field(name).type
            names += [name] if self.columns else []
            names += (f"{name}.{one.name}" for one in (kind if pa.types.is_struct(kind) else ()))
        return names

    def link(self, **fields: Any) -> str | None:
        """To the rows of a count. A file has only the first rows of each kind."""
        query = Query(**{"column": self.query.column} | fields)
        if self.address is not None:
            return f"{self.address}&view=answers&{urlencode(query.model_dump(exclude_defaults=True))}"
        if query.only == "error":
            return "#failed-rows"
        is_listed = any(one.query == query and one.found.rows for one in self.listings)
        return f"#answers-{query.only}" if is_listed else None

    def link_on(self, **fields: Any) -> str | None:
        """With the rest of this page's query."""
        return self.link(**self.query.model_dump() | fields)


def answers_card(storage: Store, partitions: list[PartitionStatus], address: str | None) -> AnswersView:
    view = _open(storage, partitions, address, Query())
    if address is not None:
        deadline, query = Deadline(_SERVERS_WORK, _SECONDS_FOR_A_CARD), Query(partition=view.focus.name)
        view.listings = [_listing(storage, view, query, _ROWS_IN_THE_REPORT, deadline)]
        return _with_its_chart(view, deadline)
    with closing(Background()) as background:
        deadline = Deadline(background, _SECONDS_IN_A_FILE)
        for only in _LISTED_IN_A_FILE:
            query = Query(only=only, partition=view.focus.name if only in _OF_ONE_PARTITION | {"all"} else "")
            view.listings.append(_listing(storage, view, query, _ROWS_IN_A_FILE, deadline))
    with closing(Background()) as background:  # the chart must not wait behind what was left undone
        # A live report links to the other columns.
        view.other_charts = [_open(storage, partitions, None, Query(column=one)) for one in view.columns[1:]]
        for one in (view, *view.other_charts):
            _with_its_chart(one, Deadline(background, _SECONDS_IN_A_FILE))
    return view


def answers_page(
    storage: Store, partitions: list[PartitionStatus], address: str, query: Query
) -> AnswersView:
    deadline, view = Deadline(_SERVERS_WORK, _SECONDS_FOR_A_PAGE), _open(storage, partitions, address, query)
    if query.only in _OF_ONE_PARTITION:
        view.query = query = query.model_copy(update={"partition": view.focus.name, "before": 0})
    view.listings = [_listing(storage, view, query, _ROWS_ON_A_PAGE, deadline)]
    return _with_its_chart(view, deadline)


def _open(
    storage: Store, partitions: list[PartitionStatus], address: str | None, query: Query
) -> AnswersView:
    partitions = sorted(partitions, key=lambda one: natural_order(one.name))
    named = {one.name: one for one in partitions}
    if query.partition and query.partition not in named:
        raise QueryError(
            f"This report has no partition {query.partition!r}. {did_you_mean(query.partition, named)}"
        )
    focus = named[query.partition] if query.partition else max(reversed(partitions), key=_interest)
    view = AnswersView(address, query, partitions, focus)
    earlier = list(islice(partitions_before(storage, focus), EARLIER_SHOWN))
    own, *others = map_calls(lambda one: open_partition(storage, one, query.column), [focus, *earlier])
    if own:
        try:
            view.answers = answers_in(own).of_column(query.column)
        except ConfigError as error:
            raise QueryError(str(error)) from None
        view.columns = list(own.plan.columns)
        others = [one and one.with_the_answer_of(own) for one in others]
        runs = [replaced_by(own, focus), *(answers_in(output) if output else None for output in others)]
        view.replaced, *alike = (_like(view.answers, one) for one in runs)
        view.earlier = [(one, answers) for one, answers in zip(earlier, alike, strict=True) if answers]
    return view


def _like(own: Answers, other: Answers | None) -> Answers | None:
    """With the same part of its answer as the value. A field that it lacks is null."""
    if other is None or own.value == (own.answer,):
        return other
    return replace(other, value=(other.answer + own.value[0].removeprefix(own.answer), *own.value[1:]))


def _interest(partition: PartitionStatus) -> tuple[bool, bool, float]:
    """The one that waits for a decision, or else the last that was written."""
    return bool(partition.progress.rows_published), partition.is_held_back, partition.updated_at


def _has_a_miss(partition: PartitionStatus) -> bool:
    return any(one.passed is False for one in partition.check_results)


def _listing(storage: Store, view: AnswersView, query: Query, size: int, deadline: Deadline) -> Listing:
    shown = replace(view, query=query).shown
    if query.only not in _OF_ONE_PARTITION:
        return Listing(query, find_rows(storage, shown, query, size, deadline))
    other = view.replaced if query.only == "replaced" else next((one for _, one in view.earlier), None)
    if not (other and view.answers):
        return Listing(query, Found())
    try:
        since = changes_since(other, view.answers, deadline)
        if isinstance(since, float):
            return Listing(query, Found(), share_compared=since)
        return Listing(query, find_rows(storage, [view.focus], query, size, deadline, since), since)
    except StorageError as error:
        return Listing(query, Found(problems=[str(error)]))


def _with_its_chart(view: AnswersView, deadline: Deadline) -> AnswersView:
    try:
        runs = [view.answers, *(answers for _, answers in view.earlier)] if view.answers else []
        view.spread = spread_of(runs, deadline) if runs and runs[0].files else None
    except StorageError as error:  # the page is useful without it
        view.problem = str(error)
    view.is_unfinished = deadline.left_work
    return view
