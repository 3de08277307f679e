"""A task is one class and one line, and an engine knows nothing of the requests to come."""

import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import airflow_provider_rayllm
from airflow_provider_rayllm.engines.protocol import Request
from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.planner.model import resolve_model
from airflow_provider_rayllm.spec.access import Access
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.tasks import TASKS, task_of
from airflow_provider_rayllm.tasks.contract import Task
from tests.support.fake_engine import FakeEngine


class CountWords(Task):
    def request(self, row):
        return Request(self.settings.sampling_params)

    def columns(self, row_fields):
        return {self.name: pa.int64(), f"{self.name}_last": pa.string()}

    def cells(self, result, sampling, schema):
        words = result.choices[0].text.split()
        return {self.name: len(words), f"{self.name}_last": words[-1]}


def test_a_registered_task_runs_with_its_own_columns_and_resumes(job, monkeypatch):
    monkeypatch.setitem(TASKS, "count", f"{__name__}:CountWords")
    job.write([{"question": "a b"}, {"question": None}, {"question": "a b c"}])
    job.succeed(task="count")
    found = [(row["response"], row["response_last"], bool(row["response_error"])) for row in job.rows()]
    assert found == [(3, "b", False), (None, None, True), (4, "c", False)]
    assert job.succeed(task="count").rows_resumed == 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"task": "embd"}, "Did you mean 'embed'"),
        ({"task": "embed", "sampling_column": "s"}, "does not sample"),
        ({"task": "embed", "output_schema": {"type": "object"}}, "Remove output_schema"),
    ],
)
def test_a_task_refuses_what_it_cannot_use(job, settings, message):
    with pytest.raises(ConfigError, match=message):
        task_of(JobSpec.parse(job.settings(**settings)))


def test_no_other_package_compares_a_tasks_name():
    package = Path(airflow_provider_rayllm.__file__).parent
    names = "|".join(TASKS)
    may = {package / "tasks", package / "client/bench"}  # each of the benchmark's peers does only some tasks
    files = [file for file in package.rglob("*.py") if may.isdisjoint(file.parents)]
    # A DAG's import gives columns and recordings their defaults, and loads no task.
    files = set(files) - {package / "spec/columns.py", package / "spec/step.py"}
    assert [file for file in files if re.search(rf'(==|!=|in) [(\[{{]?"({names})"', file.read_text())] == []


def test_jobs_that_differ_only_in_their_requests_have_equal_setups(job):
    def setup(**settings):
        spec = JobSpec.parse(job.settings(**settings))
        return resolve_model(spec, Access()).engine_setup(spec, 1, None)

    assert setup() == setup(
        prompt_config={"system_prompt": "Be brief."},
        sampling_params={"seed": 1, "logprobs": 3, "structured_outputs": {"choice": ["a"]}},
        output_format="jsonl",
        output_column="other",
        num_workers=3,
    )
    for settings in (
        {"task": "embed"},
        {"sampling_params": {"dry_multiplier": 1}},
        {"truncate_prompts": "left"},
    ):
        assert setup() != setup(**settings)


@pytest.mark.parametrize(("kind", "number"), [(list, "nan"), (np.float32, "nan"), (np.float32, "-inf")])
def test_a_vector_that_is_not_of_numbers_is_an_error_row_that_a_retry_mends(job, mocker, kind, number):
    def overflowing(engine, request, prompt, real=FakeEngine._completion):
        result = real(engine, request, prompt)
        result.embedding = kind([float(number) if prompt == "question 1" else 1.0, 0.5, -1.0])
        return result

    mocker.patch.object(FakeEngine, "_completion", overflowing)
    job.write(2)
    assert job.succeed(task="embed", max_failed_rows=1).rows_failed == 1
    good, bad = job.rows()
    assert (good["response"], bad["response"]) == ([1, 0.5, -1], None)
    assert "Set dtype='float32'" in bad["response_error"]
    mocker.stopall()
    assert job.retry(retry_failed_rows=True).rows_generated == 1
