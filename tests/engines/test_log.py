import logging

import pytest

from airflow_provider_rayllm.engines.vllm.log import UnexpectedOnly

CAST = "Attempted to load weight %s with dtype %s into parameter with dtype %s"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stored", "loaded", "is_shown"),
    [("float32", "float16", False), ("bfloat16", "float16", False), ("float8_e4m3fn", "bfloat16", True)],
)
def test_rounding_weights_to_16_bits_does_not_fill_the_log(stored, loaded, is_shown):
    import torch

    arguments = ("norm.weight", getattr(torch, stored), getattr(torch, loaded))
    record = logging.LogRecord("vllm", logging.WARNING, "", 0, CAST, arguments, None)
    assert UnexpectedOnly().filter(record) is is_shown
