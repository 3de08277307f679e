"""What the driver settles for every step of one transform."""

from dataclasses import dataclass

import ray

from airflow_provider_rayllm.planner.model import ResolvedModel
from airflow_provider_rayllm.runtime.pool.placement import Placement
from airflow_provider_rayllm.runtime.transform.spec import TransformSpec


@dataclass(frozen=True)
class Plan:
    name: str
    """Unique on the cluster."""
    spec: TransformSpec
    model: ResolvedModel
    placement: Placement
    rows: int | None = None
    """If Ray Data knows them without reading."""

    def placed_workers(self) -> int:
        """An actor is alive once its constructor has returned, and a worker's waits for its resources."""
        job = ray.JobID.from_hex(ray.get_runtime_context().get_job_id())
        actors = ray._private.state.actors(job_id=job, actor_state_name="ALIVE").values()
        return sum(self.name in actor["ActorClassName"] for actor in actors)
