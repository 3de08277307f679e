"""What a partition gets between its last shard and its ``_SUCCESS``."""

from collections.abc import Mapping

from airflow_provider_rayllm.checkpoint.claim import Claim
from airflow_provider_rayllm.checkpoint.documents import Marker
from airflow_provider_rayllm.checkpoint.fence import SupersededError
from airflow_provider_rayllm.checkpoint.table.commit_queue import CommitQueue
from airflow_provider_rayllm.errors import RayLLMError
from airflow_provider_rayllm.io.sinks.contract import MadeBy
from airflow_provider_rayllm.io.storage.paths import join


class Completion:
    def __init__(self) -> None:
        self._commits = CommitQueue()

    def prepare(self, claim: Claim, done: Mapping[int, Marker]) -> RayLLMError | None:
        """Returns why the partition cannot be completed."""
        plan = claim.plan
        if plan.empty_part:
            claim.fence.write(join(claim.layout.folder, plan.empty_part), _without_rows(claim))
        if plan.spec.output_table and not plan.selection.is_a_trial:
            try:
                self._commits.commit(claim, done)
            except SupersededError:
                raise
            except RayLLMError as error:
                return type(error)(
                    f"{error}\nThe answers are stored, so another try only commits them.", code=error.code
                )
        return None


def _without_rows(claim: Claim) -> bytes:
    plan = claim.plan
    inputs, answers = plan.written_columns(claim.layout).empty_table(), plan.written_answers.empty_table()
    return plan.sink.encode(inputs, answers, MadeBy(plan.spec.model))
