"""Which steps share engines, and in which passes over a shard's rows they are asked."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from airflow_provider_rayllm.engines.protocol import EngineNeeds, EngineSetup
from airflow_provider_rayllm.planner.model import ResolvedModel
from airflow_provider_rayllm.spec.pool import PoolSettings
from airflow_provider_rayllm.spec.step import Step
from airflow_provider_rayllm.tasks.columns import earlier_answers

# An engine applies these to every grammar, so they change the answers of a step that did not ask for them.
_OF_GRAMMARS = ("reasoning", "disable_any_whitespace", "disable_additional_properties")


@dataclass(eq=False)
class EngineGroup:
    """The steps that one kind of engine answers, by their numbers."""

    pool: PoolSettings
    models: dict[int, ResolvedModel] = field(default_factory=dict)

    @property
    def steps(self) -> dict[int, Step]:
        return {number: model.step for number, model in self.models.items()}

    def engine_setup(
        self, gpus: float, executor: str | None, row_fields: Collection[str] = ()
    ) -> EngineSetup:
        setups = [model.engine_setup(self.pool, gpus, executor, row_fields) for model in self.models.values()]
        for_grammars = (
            setups[0].grammar_context_bytes if all(one.grammar_context_bytes for one in setups) else None
        )
        return replace(
            setups[0], needs=_together([one.needs for one in setups]), grammar_context_bytes=for_grammars
        )

    def can_take(self, other: ResolvedModel) -> bool:
        models = [*self.models.values(), other]
        setups = [model.engine_setup(self.pool, 0, None) for model in models]
        kinds = [(one.settings, one.encoder, one.default_prompt, one.needs.pooling) for one in setups]
        shared = _together([one.needs for one in setups])
        return kinds[0] == kinds[-1] and all(
            getattr(setup.needs, name) == getattr(shared, name)
            for model, setup in zip(models, setups, strict=True)
            for name in _OF_GRAMMARS
            if getattr(setup.needs, name) or _may_use_grammars(model.step)
        )


def _may_use_grammars(step: Step) -> bool:
    return bool(
        step.sampling_params.structured_outputs or step.tools or step.sampling_column or step.row_function
    )


def _together(needs: list[EngineNeeds]) -> EngineNeeds:
    def each(name: str) -> list[Any]:
        return [value for one in needs if (value := getattr(one, name))]

    amounts = ("dry", "max_logprobs", "prompt_logprobs", "max_images", "max_lora_rank")
    return replace(
        needs[0],
        **{name: max(each(name)) for name in amounts if each(name)},
        **{name: each(name)[0] for name in _OF_GRAMMARS if each(name)},
        context_may_shrink=all(one.context_may_shrink for one in needs),
        max_loras=sum(each("max_loras")),
    )


@dataclass(eq=False)
class Pass:
    """Steps that share engines and use none of each other, so that a row's requests for them go together."""

    group: EngineGroup
    steps: tuple[int, ...]
    after: list["Pass"]


def passes_of(models: Sequence[ResolvedModel], pool: PoolSettings) -> list[Pass]:
    """Each comes after those that it uses."""
    uses = [set(used.values()) for used in earlier_answers([model.step for model in models])]
    groups, depths, together = list[EngineGroup](), list[int](), dict[tuple[int, int], list[int]]()
    for number, model in enumerate(models):
        if (group := next((one for one in groups if one.can_take(model)), None)) is None:
            groups.append(group := EngineGroup(pool.for_engine(model.step)))
        group.models[number] = model
        depths.append(max((depths[used] + 1 for used in uses[number]), default=0))
        together.setdefault((depths[number], groups.index(group)), []).append(number)
    passes: list[Pass] = []
    for (_, index), steps in sorted(together.items()):
        after = [one for one in passes if any(uses[number].intersection(one.steps) for number in steps)]
        passes.append(Pass(groups[index], tuple(steps), after))
    return passes
