"""How DRY gets into each of vLLM's model runners. The V2 runner itself needs a GPU."""

import importlib
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from airflow_provider_rayllm import SamplingParams
from airflow_provider_rayllm.engines.vllm import dry
from airflow_provider_rayllm.errors import ConfigError

V1, V2 = "vllm.v1.sample.logits_processor", "vllm.v1.worker.gpu.sample.logits_processor"
HISTORY = [0, 1, 2, 0, 1]
WITH_DRY = SimpleNamespace(extra_args=dry.extra_args(SamplingParams(dry_multiplier=0.5)))


class Config:
    speculative_config = None

    def __init__(self, v2, falls_back=False):
        self._v2, self._falls_back = v2, falls_back
        self.model_config = SimpleNamespace(logits_processors=None)

    @property
    def use_v2_model_runner(self):
        return self._v2 and not (self._falls_back and self.model_config.logits_processors)


def install(monkeypatch, config, *interfaces):
    monkeypatch.setattr(sys.modules[dry.install.__module__], "_has", interfaces.__contains__)
    dry.install(config)
    return " ".join(config.model_config.logits_processors)


def without_a_choice_of_runner():
    return SimpleNamespace(speculative_config=None, model_config=SimpleNamespace(logits_processors=None))


@pytest.mark.parametrize(
    ("config", "interfaces", "chosen"),
    [
        (Config(v2=False), [V1], "runner_v1"),
        (Config(v2=True, falls_back=True), [V1], "runner_v1"),
        (Config(v2=False), [V1, V2], "runner_v1"),
        (Config(v2=True), [V1, V2], "runner_v2"),
        (Config(v2=False), [V2], "runner_v2"),
        (without_a_choice_of_runner(), [V2], "runner_v2"),
    ],
)
def test_each_runner_gets_the_interface_that_it_reads(monkeypatch, config, interfaces, chosen):
    assert chosen in install(monkeypatch, config, *interfaces)


def test_dry_is_refused_where_it_would_be_ignored(monkeypatch):
    with pytest.raises(ConfigError, match="would ignore DRY"):
        install(monkeypatch, Config(v2=True), V1)
    speculating = Config(v2=True)
    speculating.speculative_config = object()
    with pytest.raises(ConfigError, match="speculative"):
        install(monkeypatch, speculating, V2)


@pytest.fixture
def step():
    torch = pytest.importorskip("torch")
    states = SimpleNamespace(
        max_num_reqs=2,
        device=torch.device("cpu"),
        prefill_len=SimpleNamespace(np=np.array([5, 5])),
        all_token_ids=SimpleNamespace(gpu=torch.tensor([HISTORY] * 2, dtype=torch.int32)),
    )
    mapping, tokens, positions = np.array([1, 0]), torch.tensor([1, 1]), torch.tensor([4, 4])
    return SimpleNamespace(
        states=states, logits=torch.zeros(2, 3), idx_mapping_np=mapping, input_ids=tokens, pos=positions
    )


@pytest.mark.slow
def test_the_v2_processor_penalizes_the_rows_of_its_slots(monkeypatch, step):
    module = importlib.import_module("airflow_provider_rayllm.engines.vllm.dry.runner_v2")
    monkeypatch.setattr(module, "token_texts", lambda config: list("abc"))
    processor = module.DryProcessor(None, step.states)
    assert processor.add_request(0, WITH_DRY)
    assert not processor.add_request(1, SimpleNamespace(extra_args=None))
    processor.apply_staged_writes()
    assert processor.apply(step.logits, step).tolist() == [[0, 0, 0], [0, 0, -0.5]]
