"""What a job spends at a hosted service, and where it stops."""

import asyncio
import time

import pytest

from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.spec.request import JobRequest
from airflow_provider_rayllm.status.report.page import render_report
from tests.support.hosted_service import PRICES, error, says
from tests.support.jobs import attempt_for


@pytest.mark.slow
@pytest.mark.parametrize(
    ("empty", "credit"),
    [
        (error(402, "Buy more."), 6),
        (error(400, "Your credit balance is too low to access the API."), 6),
        (error(400, "You have reached your specified API usage limits."), 6),
        (error(429, "You exceeded your current quota.", code="insufficient_quota"), 6),
        (error(429, "You exceeded your current quota.", type="insufficient_quota"), 0),
        (error(403, "Your team has no credits."), 0),
        (error(200, "Buy more.", code=402), 6),
    ],
)
def test_an_empty_account_fails_the_job_at_once_and_a_top_up_resumes_it(job, service, empty, credit):
    left, paid = list(range(credit)), []

    def charge(body, prompt):
        try:
            left.pop()
        except IndexError:
            return empty
        paid.append(prompt)
        return time.sleep(0.05)  # so that paid answers are under way at the first refusal

    service.quirk = charge
    job.write(12)
    summary = job.fail(**service.settings())
    assert (summary.error_code, summary.rows_failed) == ("out_of_credit", 0)
    assert (empty[1]["error"]["message"] in summary.error, len(service.requests) < 18) == (True, True)
    left += range(100)
    job.succeed(**service.settings())
    job.assert_each_row_once(12)
    assert sum(prompt != "Hello" for prompt in paid) == 12


def test_the_cost_is_that_of_the_attempts_tokens(job, service):
    job.write(10)
    priced = service.settings({"token_prices": PRICES}, sampling_params={"n": 2})
    assert job.succeed(**priced, limit=2).projection.cost == pytest.approx(4)
    assert job.succeed(**priced).cost == pytest.approx(8 * 2 * 0.2)
    assert job.succeed(**priced).cost == 0
    assert "4.00" in render_report(Storage(), str(job.output))
    assert job.succeed(**service.settings(sampling_params={"n": 2})).cost is None


def test_prices_that_cannot_be_applied_are_refused_before_any_row(job, service):
    job.write(1)
    assert "needs output" in job.fail(**service.settings({"token_prices": {"input": 1}})).error
    service.quirk = lambda body, prompt: (200, {"choices": says("Without usage")[1]["choices"]})
    assert "how many tokens" in job.fail(**service.settings({"token_prices": PRICES})).error


def test_max_cost_counts_over_the_tries_of_a_task_run_and_a_retry_raises_it(job, service):
    def run():
        settings = service.settings({"token_prices": PRICES, "max_concurrency": 2}, max_cost=3)
        request = JobRequest(run=JobSpec.parse(job.settings(**settings)), task_run="monday")
        return asyncio.run(attempt_for(request).run())

    job.write(60)
    first = run()
    assert (first.summary.error_code, first.retryable) == ("budget_spent", False)
    assert 3 <= first.summary.cost < 6
    calls, second = len(service.requests), run().summary
    assert ("1 earlier try" in second.error, len(service.requests)) == (True, calls)
    assert job.retry(overrides={"max_cost": 20}).state == "succeeded"
    job.assert_each_row_once(60)


def test_max_cost_counts_gpu_hours_too(job, mocker):
    mocker.patch("airflow_provider_rayllm.runtime.attempt._STATUS_SECONDS", 0.05)
    job.write(200)
    job.model.configure(delay=0.05, max_sequences=8)
    summary = job.fail(gpus_per_worker=1, gpu_hour_price=3600, max_cost=0.2)
    assert "max_cost allows 0.2" in summary.error
    assert summary.cost == pytest.approx(summary.gpu_seconds)
