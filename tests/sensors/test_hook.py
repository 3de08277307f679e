import json
from datetime import date

import pytest

from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.hooks import CheckpointHook
from tests.support.outputs import Attempt, write_questions

DONE, FAILED, UNTOUCHED = DAYS = ["dt=2026-12-01", "dt=2026-12-02", "dt=2026-12-03"]


@pytest.fixture
def questions(tmp_path):
    return write_questions(tmp_path / "questions", DAYS, rows=1)


@pytest.fixture
def output(tmp_path, questions):
    Attempt(questions, tmp_path / "replies", partitions=DAYS[:2]).complete(DONE).give_up(
        FAILED, "failed", "why"
    )
    return tmp_path / "replies"


def test_a_partition_reads_the_same_alone_and_in_the_status(output):
    hook = CheckpointHook()
    status = json.loads(json.dumps(hook.get_status(output)))
    assert status["partitions"] == [hook.get_partition(output, DONE), hook.get_partition(output, FAILED)]
    assert [hook.get_partition(output, day)["state"] for day in DAYS] == ["complete", "failed", "missing"]


@pytest.mark.parametrize("with_input", [False, True])
@pytest.mark.parametrize(
    ("partitions", "missing"),
    [
        (DAYS, [FAILED, UNTOUCHED]),
        (DONE, []),
        ([], []),
        ({"start": "2026-12-01", "end": date(2026, 12, 2)}, [FAILED]),
    ],
)
def test_missing_partitions_among_names_or_dates(output, questions, with_input, partitions, missing):
    assert (
        CheckpointHook().missing_partitions(output, questions if with_input else None, partitions) == missing
    )


def test_a_late_or_changed_file_makes_a_complete_partition_missing_and_a_rewritten_one_does_not(
    output, questions
):
    def missing():
        return CheckpointHook().missing_partitions(output, questions)

    write_questions(questions, [DONE], rows=1)
    assert missing() == [FAILED, UNTOUCHED]
    write_questions(questions, [DONE], rows=2)
    assert missing() == DAYS
    write_questions(questions, [DONE], rows=1)
    write_questions(questions, [DONE], rows=1, name="late.jsonl")
    assert missing() == DAYS


def test_a_range_on_an_empty_output_needs_its_key(tmp_path):
    dates = {"start": "2026-12-31", "end": "2027-01-01"}
    with pytest.raises(ConfigError, match="which key"):
        CheckpointHook().missing_partitions(tmp_path, partitions=dates)
    missing = CheckpointHook().missing_partitions(tmp_path, partitions={**dates, "key": "day"})
    assert missing == ["day=2026-12-31", "day=2027-01-01"]


@pytest.mark.parametrize("partitions", [None, {"start": "2026-12-01"}])
def test_without_an_input_the_partitions_must_be_named_in_full(output, partitions):
    with pytest.raises(ConfigError, match="input_path"):
        CheckpointHook().missing_partitions(output, partitions=partitions)
