"""What the driver settles for one stage of a transform: the steps that one model answers in one go."""

from dataclasses import dataclass

import ray

from airflow_provider_rayllm.planner.model import ResolvedModel
from airflow_provider_rayllm.planner.passes import EngineGroup, Pass
from airflow_provider_rayllm.runtime.pool.placement import Placement
from airflow_provider_rayllm.runtime.transform.spec import TransformSpec
from airflow_provider_rayllm.spec.step import Step
from airflow_provider_rayllm.tasks import task_of


@dataclass(frozen=True)
class Plan:
    name: str
    """Unique on the cluster."""
    spec: TransformSpec
    steps: tuple[Step, ...]
    """All of the transform's."""
    passes: list[Pass]
    """Those that this stage's engines answer."""
    placement: Placement
    rows: int | None = None
    """If Ray Data knows them without reading."""
    answered_before: frozenset[int] = frozenset()
    """The steps of earlier stages."""

    @property
    def group(self) -> EngineGroup:
        return self.passes[0].group

    @property
    def models(self) -> dict[int, ResolvedModel]:
        """Of this stage's steps, in the order in which they are answered."""
        return {number: self.group.models[number] for one in self.passes for number in one.steps}

    @property
    def model(self) -> ResolvedModel:
        """For what its steps share."""
        return next(iter(self.group.models.values()))

    @property
    def gains_from_order(self) -> bool:
        return any(task_of(self.steps[number]).gains_from_order for number in self.passes[0].steps)

    def placed_workers(self) -> int:
        """An actor is alive once its constructor has returned, and a worker's waits for its resources."""
        job = ray.JobID.from_hex(ray.get_runtime_context().get_job_id())
        actors = ray._private.state.actors(job_id=job, actor_state_name="ALIVE").values()
        return sum(self.name in actor["ActorClassName"] for actor in actors)
