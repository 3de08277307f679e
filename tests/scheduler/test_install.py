import sys
from types import SimpleNamespace

import pytest

from airflow_provider_rayllm.engines.vllm import scheduler


def installed(monkeypatch, version="0.26.0", vllm_kwargs=None, **changed):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__=version))
    config = SimpleNamespace(is_moe=False, is_multimodal_model=False, is_hybrid=False, is_diffusion=False)
    vars(config).update(speculative_config=None, world_size=1, scheduler_cls=None)
    vars(config).update({"async_scheduling": True, "enable_chunked_prefill": True} | changed)
    config.model_config = config.scheduler_config = config.parallel_config = config
    scheduler.install(config, vllm_kwargs or {})
    return config.scheduler_cls


def test_a_dense_text_model_on_one_card_gets_our_scheduler(monkeypatch):
    assert installed(monkeypatch) == scheduler.SCHEDULER


@pytest.mark.parametrize(
    "case",
    [
        {"version": "0.32.0"},
        {"vllm_kwargs": {"max_num_batched_tokens": 16384}},
        {"vllm_kwargs": {"scheduler_cls": "my.Own"}},
        {"vllm_kwargs": {"max_num_scheduled_tokens": 8192}},
        {"is_moe": True},
        {"is_multimodal_model": True},
        {"is_hybrid": True},
        {"is_diffusion": True},
        {"speculative_config": {"method": "ngram"}},
        {"world_size": 2},
        {"async_scheduling": False},
        {"enable_chunked_prefill": False},
    ],
    ids=str,
)
def test_any_other_engine_keeps_its_scheduler(monkeypatch, case):
    assert installed(monkeypatch, **case) is None
