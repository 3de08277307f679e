"""What the summary says of each column's ``proxy``."""

from collections import defaultdict

from airflow_provider_rayllm.checkpoint.documents import Progress, ProxyCheck, Totals
from airflow_provider_rayllm.status.summary import LabelAgreement, ProxySummary, Summary

_MOST_LABELS = 100


def fill_in_proxies(summary: Summary, partitions: list[Progress]) -> None:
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
