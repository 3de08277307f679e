"""What the job's own driver leaves behind, as status and the report show it."""

import json
import shlex

import pytest

from airflow_provider_rayllm.client.cli.main import main
from airflow_provider_rayllm.hooks import CheckpointHook
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.status.report.page import render_report
from tests.support.fake_engine import FakeModel
from tests.support.jobs import retry_job, run_job
from tests.support.outputs import write_questions

pytestmark = pytest.mark.slow


@pytest.fixture
def job(tmp_path):
    questions = write_questions(tmp_path / "in", ["dt=1", "dt=2"], ["short", "far too long a question"])
    return {"input_path": questions, "output_path": str(tmp_path / "the replies"), "input_column": "question"}


def test_status_on_s3_agrees_with_the_jobs_own_summary(job, tmp_path, moto_s3, monkeypatch, capsys):
    for name, value in moto_s3.environment.items():
        monkeypatch.setenv(name, value)
    job["output_path"] = f"{moto_s3.url}/replies"
    summary = run_job(moto_s3.access, model=FakeModel(tmp_path / "model").path, **job)
    capsys.readouterr()

    assert main(["status", job["output_path"], "--json"]) == 0

    status = json.loads(capsys.readouterr().out)
    assert [one["state"] for one in status.pop("partitions")] == ["complete", "complete"]
    assert status == summary.model_dump(mode="json")
    assert CheckpointHook().missing_partitions(job["output_path"], job["input_path"]) == []


def test_the_printed_command_mends_a_job_that_had_too_many_failed_rows(job, tmp_path, capsys, mocker):
    model = FakeModel(tmp_path / "model", max_prompt_words=2)
    assert run_job(model=model.path, max_failed_rows=0, **job).state == "failed"
    main(["status", job["output_path"]])
    program, *arguments = shlex.split(capsys.readouterr().out.splitlines()[-1])
    model.configure(max_prompt_words=None)
    mocker.patch(  # the same retry, without Ray
        "airflow_provider_rayllm.client.cli.follow.run_and_report",
        lambda retry, _: retry_job(**retry.model_dump()).state != "succeeded",
    )

    assert (program, main(arguments)) == ("rayllm", 0)

    page = render_report(Storage(), job["output_path"])
    assert "4 rows done</h1>" in page
    assert "2 attempts" in page
    assert "<polyline" in page


def test_an_embedding_is_shown_by_its_start_and_size(job, tmp_path):
    run_job(model=FakeModel(tmp_path / "model").path, task="embed", **job)
    assert "[5.0000, 0.5000, -1.0000, …] (3 dimensions)" in render_report(Storage(), job["output_path"])
