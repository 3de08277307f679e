import time

import pytest

from airflow_provider_rayllm.runtime.pool.meter import Gauges, Meter
from airflow_provider_rayllm.status.summary import Summary


@pytest.mark.parametrize(
    ("could_use_fp8", "tokens_per_row", "cached", "starved", "is_suggested"),
    [
        (True, 128, 100, {}, True),
        (False, 128, 100, {}, False),
        (True, 2, 100, {}, False),
        (True, 128, 900, {}, False),
        (True, 128, 100, {"reading": 60}, False),
    ],
)
def test_fp8_is_suggested_where_it_would_pay(
    monkeypatch, could_use_fp8, tokens_per_row, cached, starved, is_suggested
):
    meter, summary = Meter(), Summary(output_path="out", prompt_tokens=1000, cached_tokens=cached)
    meter.could_use_fp8, later = could_use_fp8, time.monotonic() + 100
    meter.enter_stage("running")
    with meter.counting("serving"):
        record = meter.add_engine()
        monkeypatch.setattr(time, "monotonic", lambda: later)
        record(Gauges(10, 0, 10 * tokens_per_row, 100, 0, starved))
    meter.fill_in(summary)
    assert ("FP8" in summary.advice) == is_suggested
