"""Between a partition's last file and its publishing: the checks, and whether it waits for an approval."""

import logging
import threading
import time
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_rayllm.checkpoint.claim import Claim
from airflow_provider_rayllm.checkpoint.documents import Success
from airflow_provider_rayllm.checkpoint.files import PartitionFiles
from airflow_provider_rayllm.checkpoint.review import CheckResult, Review
from airflow_provider_rayllm.checkpoint.table.commits import open_commits
from airflow_provider_rayllm.checks import columns, measures_of
from airflow_provider_rayllm.checks.drift import Drift
from airflow_provider_rayllm.checks.measure import Measure
from airflow_provider_rayllm.planner.baselines import Baselines
from airflow_provider_rayllm.spec.tables import OutputTable
from airflow_provider_rayllm.status.shown_rows import shown_rows

log = logging.getLogger(__name__)

_EXAMPLES, _HEARTBEAT_SECONDS = 3, 20
_FILES_AT_ONCE = threading.Semaphore(4)  # many partitions can end together


def review_files(claim: Claim, files: PartitionFiles, baselines: Baselines) -> Review:
    """Every check is measured anew. Only a reason outlives that, for the same miss of the same files."""
    review = Review(files=files.mark, baselines=baselines.mark)
    if files.plan.rows and files.plan.spec.checks:
        review.results = _measure(claim, files, baselines)
    else:
        unmeasured = {"value": None, "detail": "there are no rows"}
        review.results = [CheckResult.model_validate(check | unmeasured) for check in files.plan.spec.checks]
    if (earlier := claim.earlier_review) and earlier.files == review.files:
        accepted = {(one.name, one.finding): one.reason for one in earlier.results}
        for result in (one for one in review.results if one.is_an_error):
            result.reason = accepted.get((result.name, result.finding))
        review.published_by, review.published_at = earlier.published_by, earlier.published_at
    return review


def _measure(claim: Claim, files: PartitionFiles, baselines: Baselines) -> list[CheckResult]:
    measures = measures_of(files)
    for drift in (one for one in measures if isinstance(one, Drift)):
        drift.baseline_path, drift.baseline = baselines.by_check[drift.check.name]
    for _, batch in _batches(claim, files, measures):
        for measure in measures:
            measure.add(batch)
    results = [measure.result() for measure in measures]
    for measure, result in zip(measures, results, strict=True):
        if result.value is None and not (result.lacks_a_baseline or files.plan.selection.is_a_trial):
            result.passed = False
        elif result.passed is False:
            _add_examples(claim, files, measure, result)
    return results


def _add_examples(claim: Claim, files: PartitionFiles, measure: Measure, result: CheckResult) -> None:
    paths = [column.path for column in measure.columns]
    for number, batch in _batches(claim, files, [measure]):
        rows = pc.indices_nonzero(measure.failing(batch, result))[: _EXAMPLES - len(result.examples)]
        result.examples += shown_rows(claim.fence.storage, files, number, rows.to_pylist(), paths)
        if len(result.examples) == _EXAMPLES:
            return


def _batches(claim: Claim, files: PartitionFiles, measures: list[Measure]) -> Iterator[tuple[int, pa.Table]]:
    batches = columns.read(claim.fence.storage, files, (one for each in measures for one in each.columns))
    beat_at = time.monotonic()
    while True:
        with _FILES_AT_ONCE:
            if (batch := next(batches, None)) is None:
                return
        yield batch
        if time.monotonic() - beat_at > _HEARTBEAT_SECONDS:
            beat_at = time.monotonic()
            claim.update()


def needs_an_approval(claim: Claim, files: PartitionFiles) -> bool:
    """Not if readers have these very rows already, as when only a check has changed."""
    plan, storage = files.plan, claim.fence.storage
    if plan.spec.publish:
        return False
    success = Success.load(storage, files.layout.success)
    if not success or success.rows != plan.rows or any(marker.is_staged for marker in files.done.values()):
        return True
    table = plan.spec.output_table and open_commits(storage, OutputTable.parse(plan.spec.output_table))
    return bool(table and not table.holds(files.layout, plan, files.done))


def warn_of_results(review: Review, where: str) -> None:
    """Of those that do not stop the partition, and yet did not pass."""
    for result in (one for one in review.results if not (one.passed or one.blocks)):
        log.warning("%s", result.described(where))
        for row in result.examples:
            log.info("  %s", row.described())
