"""How the warm pool's actor learns that its pool is gone, without a cluster."""

import asyncio
import os

from airflow_provider_rayllm.runtime.pool import ray_warm_pool as ray_warm_pool


def test_it_frees_the_groups_of_a_pool_that_died_before_it_sent_its_lifeline(mocker):
    mocker.patch.dict(os.environ)
    mocker.patch.multiple(ray_warm_pool, _LIFELINE_SECONDS=0.01, _LOOK_SECONDS=0)
    ray = mocker.patch.object(ray_warm_pool, "ray")
    ray.get_runtime_context().was_current_actor_reconstructed = False
    ray.util.placement_group_table.return_value = {1: {"name": "ours-1"}, 2: {"name": "other-1"}}
    remove = mocker.patch.object(ray_warm_pool, "_remove_group")

    async def live():
        async with asyncio.timeout(5):
            await ray_warm_pool.ReservationWarmPool("ours")._running

    asyncio.run(live())
    assert {call.args for call in remove.call_args_list} == {("ours-1",)}
    ray.kill.assert_called_once_with(ray.get_runtime_context().current_actor)
