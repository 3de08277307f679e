from types import SimpleNamespace

import pytest

from airflow_provider_rayllm.engines.vllm.internals.attention.step import Step, StepPlanner


def scheduled(old=(), new=(), finished=()):
    """``old`` has each name's context, and ``new`` also the tokens that it adds, and its blocks."""
    old, new = dict(old), dict(new)
    return SimpleNamespace(
        finished_req_ids=finished,
        scheduled_cached_reqs=SimpleNamespace(req_ids=list(old), num_computed_tokens=list(old.values())),
        scheduled_new_reqs=[
            SimpleNamespace(req_id=name, num_computed_tokens=cached, block_ids=(blocks,))
            for name, (cached, _, blocks) in new.items()
        ],
        num_scheduled_tokens=dict.fromkeys(old, 1) | {name: one[1] for name, one in new.items()},
    )


def step(contexts, common_blocks=0, new=()):
    """``contexts`` add one token each. ``new`` are the cached and the added tokens of joining prompts."""
    planner, common = StepPlanner(block_size=16, cache_heads=8), list(range(common_blocks))
    # The ids of their own blocks differ only in a high byte.
    planner.plan(scheduled(new={at: (0, 99, [*common, 2**16 * (at + 1)]) for at in range(len(contexts))}))
    return planner.plan(scheduled(enumerate(contexts), {one: (*one, common) for one in new}))


@pytest.mark.parametrize(
    ("contexts", "common_blocks", "new", "shared"),
    [
        ([1100] * 200, 62, [], 992),
        ([1100] * 200, 62, [(0, 1100)], 992),
        ([1100] * 200, 62, [(800, 1)], 800),  # the rest of those blocks is not written yet
        ([1100] * 20, 62, [], 0),
        ([300] * 1000, 8, [], 0),
        ([], 62, [(992, 90)], 0),
    ],
)
def test_a_start_is_shared_when_all_have_computed_it_and_that_pays(contexts, common_blocks, new, shared):
    assert step(contexts, common_blocks, new).shared == shared


def test_a_preempted_request_counts_with_the_blocks_that_it_comes_back_with():
    planner, running = StepPlanner(16, 8), dict.fromkeys(range(200), 1100)
    planner.plan(scheduled(new={name: (0, 99, list(range(62))) for name in running}))
    planner.plan(scheduled(new={0: (0, 99, list(range(100, 162)))}))
    assert planner.plan(scheduled(running)).shared == 0
    del running[0]
    assert planner.plan(scheduled(running, finished=[0])).shared == 992


def test_one_long_context_among_short_ones_is_left_to_flash_attention():
    assert step([300] * 200 + [50_000]).is_skewed
    assert step([1300] * 40 + [2400]) == Step(), "the tail of a job with long answers keeps its graph"
    assert step([300] * 20 + [50_000]) == Step(), "a small batch is its own anyway, and keeps its graph"
    assert not step([50_000] * 200).is_skewed
    assert not step([50_100] * 200 + [51_000], common_blocks=3125).is_skewed
