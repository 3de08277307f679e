"""What a summary says of its output, from the progress of the partitions."""

from collections import defaultdict
from collections.abc import Mapping
from typing import TypedDict

from airflow_provider_rayllm.checkpoint.documents import Progress, ProxyCheck, Totals
from airflow_provider_rayllm.checkpoint.review import Review, worst_results
from airflow_provider_rayllm.status.summary import (
    MAX_LISTED,
    CheckSummary,
    ColumnSummary,
    LabelAgreement,
    ProxySummary,
    Summary,
)

_MOST_LABELS = 100


class Counts(TypedDict):
    rows_total: int
    rows_done: int
    rows_failed: int
    rows_truncated: int
    rows_empty: int
    rows_input_cut: int
    prompt_tokens: int
    generated_tokens: int
    cached_tokens: int
    shards_total: int
    shards_done: int
    shards_failed: int


def counts_of(partitions: list[Progress]) -> Counts:
    totals = Totals.sum(one.totals for one in partitions)
    return Counts(
        rows_total=sum(one.rows_total for one in partitions),
        rows_done=totals.rows,
        rows_failed=totals.failed,
        rows_truncated=totals.truncated,
        rows_empty=totals.empty,
        rows_input_cut=totals.input_cut,
        prompt_tokens=totals.prompt_tokens,
        generated_tokens=totals.generated_tokens,
        cached_tokens=totals.cached_tokens,
        shards_total=sum(one.shards_total for one in partitions),
        shards_done=sum(one.shards_done for one in partitions),
        shards_failed=sum(one.shards_failed for one in partitions),
    )


def fill_in_checks(summary: Summary, reviews: Mapping[str, Review | None]) -> None:
    worst = worst_results({name: review for name, review in reviews.items() if review})
    summary.checks = [CheckSummary(name=one.name, value=one.value, passed=one.passed) for _, one in worst]


def fill_in_counts(summary: Summary, partitions: list[Progress], failures: dict[str, str]) -> Summary:
    """Set the fields of ``summary`` that describe the output."""
    for name, count in counts_of(partitions).items():
        setattr(summary, name, count)
    of_the_attempt, summary.columns = summary.columns, {}
    for name, totals in Totals.sum(one.totals for one in partitions if one.totals.columns).columns.items():
        counts = dict(of_the_attempt.get(name, ())) | counts_of([Progress(totals=totals)])
        counts |= {"rows_skipped": totals.skipped, "rows_by_proxy": totals.by_proxy}
        summary.columns[name] = ColumnSummary.model_validate(counts)
    _fill_in_proxies(summary, partitions)
    summary.rows_skipped = sum(one.rows_skipped for one in partitions)
    summary.rows_exploded = sum(one.totals.exploded for one in partitions)
    summary.partitions_total = len(partitions)
    summary.failed_shards = {name: failures[name][:300] for name in sorted(failures)[:MAX_LISTED]}
    return summary


def _fill_in_proxies(summary: Summary, partitions: list[Progress]) -> None:
    checks = {name: check for one in partitions for name, check in one.proxy_checks.items()}
    summary.rows_by_proxy, summary.proxy = sum(one.totals.by_proxy for one in partitions), {}
    for column in sorted({check.column for check in checks.values()}):
        totals = Totals.sum(one.totals.of(column) for one in partitions)
        summary.proxy[column] = _summary_of([one for one in checks.values() if one.column == column], totals)


def _summary_of(checks: list[ProxyCheck], totals: Totals) -> ProxySummary:
    """Each check counts by the rows that it stands for."""
    rows, agreeing, checked = defaultdict[str, float](float), defaultdict[str, float](float), dict[str, int]()
    unanswerable = 0.0
    for check in checks:
        weight = check.rows / max(sum(check.checked.values()), 1)
        unanswerable += weight * check.unanswerable
        for label, count in check.checked.items():
            rows[label] += weight * count
            agreeing[label] += weight * check.agreed.get(label, 0)
            checked[label] = checked.get(label, 0) + count
    shares = sorted((round(agreeing[label] / rows[label], 3), label) for label in rows)
    return ProxySummary(
        share=round(totals.by_proxy / max(totals.rows - totals.skipped, 1), 4),
        agreement=round(sum(agreeing.values()) / (sum(rows.values()) + unanswerable), 4) if rows else None,
        labels={
            label: LabelAgreement(rows=checked[label], agreement=share)
            for share, label in shares[:_MOST_LABELS]
        },
    )
