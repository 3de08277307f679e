"""A source that is one file and one line serves jobs, retries, the preview and missing partitions."""

import json

import pytest

from airflow_provider_rayllm.client.cli.main import main
from airflow_provider_rayllm.io.sources import SOURCES
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.spec.inputs import InputOptions
from airflow_provider_rayllm.status.missing import missing_by_input


@pytest.fixture
def commit(job, mocker):
    mocker.patch.dict(SOURCES, toy="tests.support.toy_source:ToySource")
    job.input.mkdir()
    return lambda days: (job.input / "_toy_log").write_text(json.dumps(days))


def test_a_job_runs_resumes_and_notices_changes(job, commit):
    def missing():
        return missing_by_input(Storage(), str(job.output), [str(job.input)], None, InputOptions())

    commit({"1": [0, 5]})
    assert job.succeed(rows_per_shard=2).shards_total == 3
    commit({"1": [0, 5], "2": [5, 7]})
    assert missing() == ["day=2"]
    assert job.succeed().rows_generated == 2
    commit({"1": [0, 5], "2": [5, 8]})
    assert job.succeed().rows_generated == 1
    assert missing() == []

    next(job.output.glob("day=1/part-000001*")).unlink()
    assert job.retry().rows_generated == 2
    job.assert_each_row_once(8)


def test_the_preview_reads_it(job, commit, capsys):
    commit({"1": [0, 5]})
    assert main(["preview", "--input", str(job.input), "--input-column", "question"]) == 0
    printed = capsys.readouterr().out
    assert "1 file: toy" in printed
    assert "question 4" in printed


def test_a_mix_of_sources_is_refused(job, commit):
    commit({"1": [0, 5]})
    assert "mixes files and toy" in job.fail(input_path=[job.input, job.write(2, "../other.jsonl")]).error
