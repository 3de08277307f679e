"""What Ray's errors mean for a pool. No cluster is started."""

from ray.exceptions import RayActorError

from airflow_provider_rayllm.runtime.pool.ray_backend import _failure_behind


def test_a_process_that_ray_is_ending_does_not_replace_its_workers():
    ending = "The actor is dead because its owner has died. Owner worker exit type: INTENDED_SYSTEM_EXIT"
    assert _failure_behind(RayActorError(error_msg=ending)).kind == "fatal"
    assert _failure_behind(RayActorError(error_msg="The actor's node has died.")).kind == "lost"
