"""Our scheduler beside vLLM's own, each in the loop of vLLM's core, with made-up tokens for a model."""

import random
from collections import Counter, deque
from concurrent.futures import Future
from unittest import mock

import numpy as np
import pytest

from airflow_provider_rayllm.engines.vllm.install import is_newest
from tests.support.engines import TEXT_MODEL

if not is_newest():
    pytest.skip("tests/compat/test_newest_vllm.py runs this", allow_module_level=True)

import torch
from vllm import SamplingParams
from vllm.engine.arg_utils import EngineArgs
from vllm.sampling_params import RepetitionDetectionParams, StructuredOutputsParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup, ManagerConfig
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

from airflow_provider_rayllm.engines.vllm.internals.scheduler import BatchScheduler, obstacle

pytestmark = pytest.mark.slow

BLOCK, LONGEST, VOCABULARY, END, STOP = 16, 200, 60, 0, 1
KINDS = [
    {},
    {"ignore_eos": True},
    {"stop_token_ids": [STOP]},
    {"repetition_detection": RepetitionDetectionParams(max_pattern_size=1, min_count=2)},
    {"structured_outputs": StructuredOutputsParams(regex=".*")},
]


@pytest.fixture(scope="module")
def config():
    sizes = {"max_model_len": LONGEST, "max_num_seqs": 48, "max_num_batched_tokens": 256, "block_size": BLOCK}
    config = EngineArgs(TEXT_MODEL, scheduling_policy="priority", **sizes).create_engine_config()
    config.scheduler_config.async_scheduling = True
    config.scheduler_config.max_num_scheduled_tokens = 512  # vLLM allows that, and keeps to the 256
    init_none_hash(sha256)
    return config


def cache_of(blocks, groups=1):
    spec = AttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=64, dtype=torch.bfloat16)
    manager = ManagerConfig(FullAttentionManager, FullAttentionManager.Params())
    return KVCacheConfig(blocks, [], [KVCacheGroup({"layer": spec}, manager, BLOCK)] * groups)


class Core:
    """Up to ``depth`` steps are under way at once, as in vLLM."""

    def __init__(self, kind, config, blocks, depth):
        config.cache_config.num_gpu_blocks = blocks
        grammars = StructuredOutputManager(config)
        self.scheduler = kind(config, cache_of(blocks), grammars, BLOCK, collect_stats=True)
        self._under_way, self._depth = deque(), depth

    def add(self, number, prompt, priority, sampling):
        params = SamplingParams(**sampling)
        params.update_from_generation_config({}, END)
        hasher = get_request_block_hasher(BLOCK, sha256, 0)
        request = Request(
            str(number), prompt, params, None, 0, number, priority=priority, block_hasher=hasher
        )
        if request.structured_output_request:
            request.structured_output_request.grammar = compiled = Future()
            compiled.set_result(mock.Mock(StructuredOutputGrammar, accept_tokens=lambda _, ids: ids != [2]))
        self.scheduler.add_request(request)

    def schedule(self):
        """All that the model runner is told, but for the order of the sequences."""
        step = self.scheduler.schedule()
        step.num_scheduled_tokens = dict(sorted(step.num_scheduled_tokens.items()))  # they end in this order
        self._under_way.append((step, self._sample(step)))
        told, old = dict(vars(step)), step.scheduled_cached_reqs
        parts = old.req_ids, old.new_block_ids, old.num_computed_tokens, old.num_output_tokens
        return told | {
            "scheduled_cached_reqs": {name: rest for name, *rest in zip(*parts, strict=True)},
            "scheduled_new_reqs": [
                (new.req_id, new.block_ids, new.num_computed_tokens) for new in step.scheduled_new_reqs
            ],
        }

    def _sample(self, step):
        requests = [self.scheduler.requests[name] for name in step.num_scheduled_tokens]
        tokens = [
            random.Random(f"{one.request_id} {one.num_computed_tokens}").getrandbits(20) for one in requests
        ]
        sampled = [
            [] if one.is_prefill_chunk else [token % VOCABULARY]
            for one, token in zip(requests, tokens, strict=True)
        ]
        logprobs = None
        if any(one.sampling_params.logprobs is not None for one in requests):
            logprobs = LogprobsLists(np.array(tokens)[:, None], np.array(tokens)[:, None], np.array(tokens))
        return ModelRunnerOutput([one.request_id for one in requests], sampled, logprobs)

    def update(self):
        """What the engine's client is told."""
        if len(self._under_way) < self._depth:
            return {}
        told = self.scheduler.update_from_output(*self._under_way.popleft())[0]
        packed = told.packed_logprobs
        return {
            one.request_id: (
                *(one.new_token_ids, one.finish_reason, one.stop_reason, one.prefill_stats),
                [event.type for event in one.events or ()],
                packed and packed.logprobs[packed.cu_num_generated_tokens[at] :][:1].tolist(),
            )
            for at, one in enumerate(told.outputs)
        }

    def counters(self):
        """Whatever vLLM counts for a sequence, so that a new counter of a new release shows here."""
        return {
            name: {field: value for field, value in vars(request).items() if isinstance(value, int)}
            for name, request in self.scheduler.requests.items()
        }


def arrival(choose, number):
    start = [choose.randrange(3)] * choose.choice([0, 40])
    prompt = start + choose.choices(range(VOCABULARY), k=choose.choice([1, 15, 16, 17, 60, 130]))
    sampling = choose.choice(KINDS) | {"max_tokens": choose.randint(1, choose.choice([4, 40, 300]))}
    return number, prompt, -(choose.random() < 0.1), sampling | ({"logprobs": 0} if number % 90 == 0 else {})


@pytest.mark.parametrize(("blocks", "depth"), [(30, 2), (100, 2), (1000, 2), (60, 3)])
def test_both_schedulers_make_the_same_steps_and_answers(config, blocks, depth, mocker):
    choose, number, seen = random.Random(blocks), 0, Counter()
    ours, vllms = cores = [Core(kind, config, blocks, depth) for kind in (BatchScheduler, AsyncScheduler)]
    short_way = mocker.spy(ours.scheduler, "_only_goes_on")
    while number < 250 or vllms.scheduler.has_requests():
        for _ in range(choose.choice([0, 0, 0, 1, 6]) if number < 250 else 0):
            arriving = arrival(choose, number := number + 1)
            for core in cores:
                core.add(*arriving)
        step = vllms.schedule()
        assert ours.schedule() == step
        if vllms.scheduler.running and choose.random() < 0.03:
            aborted = choose.choice(vllms.scheduler.running).request_id
            for core in cores:
                core.scheduler.finish_requests(aborted, RequestStatus.FINISHED_ABORTED)
        told = vllms.update()
        assert ours.update() == told
        assert ours.counters() == vllms.counters()
        seen.update(str(one[1]) for one in told.values())
        seen["preempted"] += len(step["preempted_req_ids"])

    assert set(seen) == {"None", "stop", "length", "repetition", "error", "preempted"}
    assert bool(seen["preempted"]) == (blocks < 1000)
    assert sum(short_way.spy_return_list) > seen["None"] / 4
    assert ours.scheduler.kv_cache_manager.usage == 0


def test_our_scheduler_leaves_other_caches_to_vllm(config):
    assert obstacle(config, cache_of(10)) is None
    assert obstacle(config, cache_of(10, groups=2)) == "it does not go with this model's kind of cache"
