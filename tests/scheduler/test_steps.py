"""Our scheduler on vLLM's real cache and grammars, with a random choice of tokens in place of the model."""

import json
import os
import pkgutil
from random import Random
from unittest import mock

import pytest

from airflow_provider_rayllm.bench.models import BenchTokenizer, model_folder
from airflow_provider_rayllm.bench.plan import DEFAULT_TOKENIZER
from airflow_provider_rayllm.engines.vllm.scheduler import SCHEDULER
from airflow_provider_rayllm.storage.router import Storage

pytestmark = pytest.mark.slow

VLLMS = "vllm.v1.core.sched.async_scheduler.AsyncScheduler"
SEQUENCES, STEP_TOKENS, BLOCKS, END = 1024, 16384, 20_000, 2
SCHEMA = {
    "type": "object",
    "properties": {
        "mood": {"enum": ["calm", "angry"]},
        "items": {"type": "integer", "maximum": 99, "minimum": 1},
    },
    "required": ["mood", "items"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    vllm = pytest.importorskip("vllm")
    if not vllm.__version__.startswith("0.26."):
        pytest.skip("The scheduler is for vLLM 0.26.")
    tokenizer = BenchTokenizer(DEFAULT_TOKENIZER)
    # Making a config also sets variables for the engine.
    with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(tmp_path_factory.mktemp("cache"))):
        made = vllm.EngineArgs(
            model=str(model_folder("tiny", tokenizer, Storage())),
            max_num_seqs=SEQUENCES,
            max_num_batched_tokens=STEP_TOKENS,
            enable_prefix_caching=False,
            structured_outputs_config=vllm.config.StructuredOutputsConfig(
                disable_any_whitespace=True, backend="xgrammar"
            ),
        ).create_engine_config()
    made.cache_config.num_gpu_blocks = BLOCKS
    return made


def scheduler_with(config, name, rows, prompt_tokens=100, max_tokens=60, grammar=None):
    import torch
    from vllm import SamplingParams
    from vllm.sampling_params import StructuredOutputsParams
    from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig, KVCacheGroupSpec
    from vllm.v1.request import Request
    from vllm.v1.structured_output import StructuredOutputManager

    layer = FullAttentionSpec(block_size=16, num_kv_heads=2, head_size=64, dtype=torch.bfloat16)
    cache, grammars = (
        KVCacheConfig(BLOCKS, [], [KVCacheGroupSpec(["0"], layer)]),
        StructuredOutputManager(config),
    )
    grammars._use_async_grammar_compilation = False
    scheduler = pkgutil.resolve_name(name)(config, cache, grammars, block_size=16)
    for row in range(rows):
        structured = StructuredOutputsParams(json=SCHEMA) if grammar and row % 10 else None
        if structured:
            structured._backend = grammar
        sampling = SamplingParams(max_tokens=max_tokens, structured_outputs=structured)
        sampling.update_from_generation_config({}, END)
        request = Request(str(row), [1000 + row] * prompt_tokens, sampling, None)
        grammars.grammar_init(request)
        scheduler.add_request(request)
    return scheduler


def run(scheduler):
    """The tokens of each step, and of each answer. An answer depends only on its row and its masks."""
    import numpy as np
    from vllm.v1.outputs import ModelRunnerOutput

    requests, steps = dict(scheduler.requests), []
    randoms = {name: Random(name) for name in requests}

    def sample(name, mask):
        if requests[name].is_prefill_chunk:
            return []
        if mask is None:
            return [1000]
        word = int(randoms[name].choice(np.flatnonzero(mask)))
        return [32 * word + randoms[name].choice([bit for bit in range(32) if int(mask[word]) >> bit & 1])]

    while scheduler.has_unfinished_requests():
        step = scheduler.schedule()
        found, names = scheduler.get_grammar_bitmask(step), list(step.num_scheduled_tokens)
        masks = (
            dict(zip(found.structured_output_request_ids, found.grammar_bitmask, strict=True))
            if found
            else {}
        )
        tokens = [sample(name, masks.get(name)) for name in names]
        places = {name: at for at, name in enumerate(names)}
        scheduler.update_from_output(step, ModelRunnerOutput(names, places, tokens))
        steps.append(step.total_num_scheduled_tokens)
    return steps, {name: list(request.output_token_ids) for name, request in requests.items()}


def test_prompts_enter_in_small_steps_while_many_structured_answers_are_under_way(config):
    steps, answers = run(scheduler_with(config, SCHEDULER, rows=1200, grammar="xgrammar"))
    assert steps[:4] == [STEP_TOKENS] * 4
    assert max(steps[4:14]) == 2048
    assert sum(steps) == sum(99 + len(answer) for answer in answers.values()), "no token is computed twice"


@pytest.mark.parametrize(("max_tokens", "grammar"), [(30, None), (2, "xgrammar")])
def test_free_text_and_work_that_is_mostly_prompts_keep_vllms_steps(config, max_tokens, grammar):
    ours, vllms = (
        run(scheduler_with(config, name, 1200, 100, max_tokens, grammar)) for name in (SCHEDULER, VLLMS)
    )
    assert ours == vllms


@pytest.mark.parametrize("grammar", ["xgrammar", "guidance"])
def test_each_answer_gets_the_masks_that_vllm_gives_it(config, grammar):
    ours, vllms = (run(scheduler_with(config, name, 800, grammar=grammar))[1] for name in (SCHEDULER, VLLMS))
    assert ours == vllms
    text_of = BenchTokenizer(DEFAULT_TOKENIZER)._tokenizer.decode
    objects = [json.loads(text_of(answer)) for name, answer in ours.items() if int(name) % 10]
    assert {one["mood"] for one in objects} == {"calm", "angry"}


@pytest.mark.parametrize("thinking", [range(0, 200, 3), range(200)], ids=["some", "all"])
def test_an_answer_that_is_still_thinking_may_take_any_token(config, monkeypatch, thinking):
    scheduler = scheduler_with(config, SCHEDULER, 200, prompt_tokens=10, grammar="xgrammar")
    grammars = scheduler.structured_output_manager
    monkeypatch.setattr(
        grammars, "should_fill_bitmask", lambda request: int(request.request_id) not in thinking
    )
    grammars._grammar_bitmask = grammars.backend.allocate_token_bitmask(SEQUENCES).zero_()
    found = scheduler.get_grammar_bitmask(scheduler.schedule())
    masks = dict(zip(map(int, found.structured_output_request_ids), found.grammar_bitmask, strict=True))
    assert len(masks) > grammars.fill_bitmask_parallel_threshold
    assert all(mask.any() and (mask == -1).all() == (row in thinking) for row, mask in masks.items())
