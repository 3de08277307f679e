"""A row is cut off if any of its choices is."""

import pytest

from airflow_provider_rayllm.engines.protocol import Choice, Completion
from tests.support.fake_engine import FakeEngine


@pytest.mark.slow
@pytest.mark.parametrize("output_format", ["parquet", "jsonl", "openai"])
def test_a_later_choice_that_is_cut_off_is_counted_and_redone(job, mocker, output_format):
    cut = {"question 1": [0], "question 4": [2], "question 7": [1, 2]}

    def completion(request, prompt):
        short = cut.get(prompt, []) if request.sampling.max_tokens < 50 else []
        return Completion(1, [Choice("a", "length" if one in short else "stop", 1) for one in range(3)])

    mocker.patch.object(FakeEngine, "_completion", side_effect=completion)
    job.write(9)
    settings = {"sampling_params": {"n": 3, "max_tokens": 5}, "output_format": output_format}
    assert job.succeed(**settings, rows_per_shard=3).rows_truncated == 3
    summary = job.retry(truncated_rows=True, max_tokens=50)
    assert (summary.state, summary.rows_truncated) == ("succeeded", 0)
    assert sorted(job.model.answered()[9:]) == list(cut)
