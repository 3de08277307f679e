"""Each cause has one piece of advice: in the error, the report, the status, the runbook and the form."""

import copy
import json
import re
import runpy
from html import unescape
from pathlib import Path
from typing import get_args
from unittest import mock

import pytest

from airflow_provider_rayllm.client.cli.main import main
from airflow_provider_rayllm.errors import ErrorCode, InputError, StorageError
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.remedies import REMEDIES
from airflow_provider_rayllm.runtime.file_work import FileWork
from airflow_provider_rayllm.spec.request import RetrySpec
from airflow_provider_rayllm.status.report.live import LivePage, TaskTry
from airflow_provider_rayllm.status.report.page import render_report
from tests.support.airflow_tasks import TaskRun
from tests.support.jobs import retry_job
from tests.support.outputs import Attempt, write_questions

ROOT = Path(__file__).parents[2]
MISLEADING = "Cannot read my invoice, which was renamed, and max_failed_rows allows it"


@pytest.fixture(scope="module")
def example_dags():
    from airflow.sdk import DAG

    with (
        pytest.MonkeyPatch.context() as patch,
        mock.patch.object(DAG, "__enter__", autospec=True, side_effect=DAG.__enter__) as entered,
    ):
        patch.syspath_prepend(ROOT / "dags")
        for path in (ROOT / "dags").glob("rayllm_*.py"):
            runpy.run_path(str(path))
    return {dag.dag_id: dag for (dag,), _ in entered.call_args_list}


def test_the_runbook_has_each_code_and_its_advice_word_for_word():
    table = (ROOT / "docs/runbook.md").read_text().partition("## The task failed")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| `(\w+)` \| (.*?) \| (.*) \|$", table, re.M)[1:]
    assert rows == [(code, REMEDIES[code].title, REMEDIES[code].advice) for code in get_args(ErrorCode)]
    assert len(rows) == len(REMEDIES)


def test_the_form_has_every_setting_that_a_retry_is_advised_to_take(example_dags):
    advised = {
        name for one in REMEDIES.values() if one.retry is not None for name in [*one.settings, *one.retry]
    }
    assert advised <= set(example_dags["rayllm_retry"].params)


def test_every_field_of_every_form_says_what_it_is_for(example_dags):
    fields = [(dag, name) for dag in example_dags.values() for name in dag.params]
    assert len(fields) > 20
    assert [(dag.dag_id, name) for dag, name in fields if not dag.params.get_param(name).description] == []


def page_of(job, **options):
    return unescape(re.sub("</?code>", "`", render_report(Storage(), str(job.output), **options)))


def advice_in(text):
    """The codes whose advice it holds, each as often as it does."""
    return [code for code, one in REMEDIES.items() for _ in range(text.count(one.advice))]


def assert_advised_everywhere(job, capsys, summary, code):
    main(["status", str(job.output), "--json"])
    assert (summary.error_code, json.loads(capsys.readouterr().out)["error_code"]) == (code, code)
    main(["status", str(job.output)])
    this_try = TaskTry("failed", error=summary.error, error_code=summary.error_code, ended_at=4e9)
    lead = page_of(job, live=LivePage(this_try=this_try)).partition("</header>")[0]
    texts = summary.error, capsys.readouterr().out, page_of(job).partition("</header>")[0], lead
    assert list(map(advice_in, texts)) == [[code]] * 4


@pytest.mark.parametrize(
    ("behaviour", "code"),
    [
        ({"max_prompt_words": 1}, "too_many_failed_rows"),
        ({"start_error": MISLEADING}, "engine_did_not_start"),
        ({"die_after": 0, "die_always": True, "last_words": MISLEADING}, "engine_keeps_dying"),
        ({"die_after": 0, "die_always": True, "last_words": "ImportError: x"}, "packages_do_not_fit"),
    ],
)
def test_the_error_the_status_and_the_report_give_the_same_advice(job, capsys, behaviour, code):
    job.write(3)
    job.model.configure(**behaviour)
    assert_advised_everywhere(job, capsys, job.fail(max_engine_restarts=1), code)


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (InputError(MISLEADING), "shards_failed"),
        (InputError(MISLEADING, code="input_changed"), "input_changed"),
        (StorageError(MISLEADING, code="storage_failed"), "storage_failed"),
        (KeyError(MISLEADING), "unexpected_error"),
    ],
)
def test_the_code_of_a_workers_error_chooses_the_advice_and_its_words_do_not(
    job, capsys, mocker, error, code
):
    job.write(1)
    mocker.patch.object(FileWork, "load", side_effect=error)
    assert_advised_everywhere(job, capsys, job.fail(max_shard_retries=0), code)


@pytest.mark.parametrize("words", ["Cannot read my invoice", "2 shards failed", "What to do: pay"])
def test_a_users_text_never_chooses_the_advice(job, words):
    job.write([{words: "a"}])
    summary = job.fail(input_column="question")
    assert (words in summary.error, summary.error_code, advice_in(summary.error)) == (True, None, [])


def test_a_refusal_tells_other_settings_from_other_input(job):
    job.write(2)
    job.succeed()
    assert job.fail(template="{input} has other content").error_code == "settings_changed"
    assert job.fail(filters=[("id", ">", 0)]).error_code == "settings_changed"
    (job.input / "a.jsonl").unlink()
    job.write(3, "b.jsonl", first=2)
    assert job.fail().error_code == "input_missing"


@pytest.mark.parametrize("code", [None, "of_a_later_release"])
def test_a_stored_failure_without_a_known_code_shows_its_text_and_the_plain_retry(job, capsys, code):
    attempt = Attempt(write_questions(job.input, [""]), job.output)
    attempt.fail_shard("", 0, MISLEADING, code).give_up("", "failed", MISLEADING, code)
    main(["status", str(job.output)])
    text = capsys.readouterr().out
    assert (MISLEADING in text, advice_in(text)) == (True, ["shards_failed"])
    assert text.endswith(f"rayllm retry {job.output}\n")


@pytest.mark.usefixtures("ray_connection")
def test_a_form_that_is_filled_in_as_advised_gives_a_retry_that_the_job_takes(example_dags, dashboard, job):
    job.write(2)
    job.model.configure(start_error="CUDA out of memory")
    job.fail()
    job.model.configure(start_error=None)
    dag = example_dags["rayllm_retry"]
    sizes = {
        "max_model_len": 512,
        "max_num_seqs": 8,
        "gpu_memory_utilization": 0.8,
        "tensor_parallel_size": 2,
    }
    advised = {"vllm_kwargs": sizes, "timeouts": {"resources": 3600}, "max_failed_rows": 0}
    advised |= {"accelerator_type": "L4", "max_engine_restarts": 20, "max_gpu_hours": 1.5}
    form = {**dag.params.dump(), **advised, "output_path": str(job.output), "ray_conn_id": "ray"}

    TaskRun(copy.copy(dag.get_task("retry")), params=form).finish()

    retry = dashboard.job.request["retry"]
    assert RetrySpec.parse(retry).overrides.keys() == advised.keys()
    assert retry_job(**retry).state == "succeeded"


@pytest.mark.usefixtures("ray_connection")
@pytest.mark.parametrize(("typed", "state"), [("1.0", "succeeded"), ("1", "failed"), (2, "succeeded")])
def test_the_form_tells_a_share_of_all_rows_from_one_row(example_dags, dashboard, job, typed, state):
    job.write([{"question": None}, {"question": None}, {"question": "fine"}])
    job.fail()
    dag = example_dags["rayllm_retry"]
    typed = copy.copy(dag.params.get_param("max_failed_rows")).resolve(typed)
    form = {
        **dag.params.dump(),
        "max_failed_rows": typed,
        "output_path": str(job.output),
        "ray_conn_id": "ray",
    }

    TaskRun(copy.copy(dag.get_task("retry")), params=form).finish()

    assert retry_job(**dashboard.job.request["retry"]).state == state
