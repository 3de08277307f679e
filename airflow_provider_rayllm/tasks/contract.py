"""What the rest of the product asks of a task."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import pyarrow as pa

from airflow_provider_rayllm.checkpoint.answers import ANSWERED_BY, BY_MODEL
from airflow_provider_rayllm.engines.models.config import ModelConfig
from airflow_provider_rayllm.engines.protocol import Completion, EngineNeeds, Request
from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.io.media.expected import Expected
from airflow_provider_rayllm.spec.access import Secrets
from airflow_provider_rayllm.spec.sampling import SamplingParams
from airflow_provider_rayllm.spec.step import Step

if TYPE_CHECKING:
    from airflow_provider_rayllm.io.media.recordings import RecordingLoader

_TASK_OF_SETTING = {
    "labels": "classify",
    "proxy": "classify",
    "query_column": "score",
    "language": "transcribe",
    "audio_config": "transcribe",
}


Ask = Callable[[Request], asyncio.Future[Completion]]
"""A call to the step's model. Its future raises `RowError` for a request that is refused."""


@dataclass(slots=True, eq=False)
class Row:
    cells: Mapping[str, Any]
    name: str
    """The same in every run. It decides the row's seed."""
    overrides: dict[str, Any]
    """The sampling fields that the row sets for itself."""
    answer_columns: Collection[str] | None = None
    """What the output has room for, if that is known."""
    requests: Sequence[Request] = ()
    """For `Task.run`, those that are known beforehand."""
    max_tokens: int | None = None
    """A redo of cut-off rows allows each of its calls at least this many."""
    step: int = 0
    """As in `Request`."""
    expected: Expected | None = None
    """As in `Request`."""

    @property
    def is_a_warm_up(self) -> bool:
        """No row of the input: it only makes a request of the job's kind."""
        return not self.cells


Asked = Request | Row
"""A row as a worker holds it: its one request, or itself if it takes a `Task.run`."""


@dataclass(frozen=True)
class Host:
    """What a worker offers to `Task.serve`."""

    capacity: asyncio.Future[int]
    """How many calls may be open, once the engine has started."""
    row_seconds: float
    save_tokenizer: Callable[[str], bool] | None
    secrets: Secrets
    warnings: set[str]
    changed: asyncio.Event
    """To be set when `Task.backlog` falls."""
    recordings: "RecordingLoader | None" = None


class Task(ABC):
    """Its constructor raises `ConfigError` for settings that it cannot use."""

    pooling: str | None = None
    """As in `EngineNeeds`. A task that pools has no answer tokens, and no chat template unless asked for."""
    openai_prompts: ClassVar[tuple[str, ...]] = ("messages", "prompt")
    """The fields of an OpenAI request that it takes its prompt from."""
    builds_its_prompts: ClassVar[bool] = False
    """Each row goes to `run` as it is."""
    hears: ClassVar[bool] = False
    """Its input is a recording, and its model has no prompt to tokenize."""
    answers_with: ClassVar[Literal["anything", "a label", "numbers"]] = "anything"
    """For those who compare and chart its answers."""

    def __init__(self, settings: Step) -> None:
        self.settings, self.name = settings, settings.output_column
        self.by_the_model = {self.name + ANSWERED_BY: BY_MODEL} if settings.proxy else {}
        """The cells that tell an answer from a proxy's."""
        self.step_of_calls = settings
        """What the tokenizer and the engine are to know of the requests."""
        for name, task in _TASK_OF_SETTING.items():
            if getattr(settings, name) and settings.task != task:
                raise ConfigError(f"{name} has no effect on task={settings.task!r}. Set task={task!r}.")

    def settings_from(self, model: ModelConfig) -> dict[str, Any]:
        """The settings that the model decides. Raises `ConfigError` for a model that cannot do the task."""
        return {}

    @property
    def gains_from_order(self) -> bool:
        """Whether rows that start alike or name one adapter are better sent together."""
        return not (self.builds_its_prompts or (self.pooling and self.settings.lora_config is None))

    @abstractmethod
    def request(self, row: Row) -> Request:
        """The row's request, into which `PromptBuilder` puts the prompt. May raise `RowError`."""

    async def run(self, row: Row, llm: Ask) -> Completion:
        """A row's answer from any number of calls. May raise `RowError`.

        A row of one request needs no coroutine, so the pipeline sends that itself.
        """
        (request,) = row.requests
        return await llm(request)

    async def serve(self, host: Host) -> None:  # noqa: B027
        """Whatever `run` needs beside it, such as a process. It is cancelled when the worker ends."""

    @property
    def backlog(self) -> float:
        """How many calls the running rows are about to make."""
        return 0

    @abstractmethod
    def columns(self, row_fields: Collection[str]) -> dict[str, pa.DataType]:
        """The answer's column, then any beside those that every task has."""

    @abstractmethod
    def cells(self, result: Completion, sampling: SamplingParams | None, schema: pa.Schema) -> dict[str, Any]:
        """The values for `columns`. An answer that is kept but is not good sets ``<name>_error`` too."""

    def needs(self, row_fields: Collection[str]) -> EngineNeeds:
        """``row_fields`` are the sampling fields that rows may set for themselves."""
        may_shrink = not (self.pooling or self.settings.context_shapes_answers)
        return EngineNeeds(pooling=self.pooling, context_may_shrink=may_shrink)

    def warnings(self, result: Completion) -> Iterator[str]:
        """For the job's log and summary, where each text stands once."""
        return iter(result.warnings)

    def is_repeatable(self, request: Request) -> bool:
        """Whether an equal request is sure to get an equal answer."""
        return True

    def adopted(self, cells: dict[str, Any], schema: pa.Schema) -> dict[str, Any] | None:
        """A stored answer, for an output that may have other columns. ``None`` if it would lose a part."""
        return cells | self.by_the_model

    def finish(self, answers: pa.Table, embedding_size: int | None) -> pa.Table:
        """The columns as they are written, where that takes what only an engine knows."""
        return answers

    def refuse_sampling(self, but: Collection[str] = ()) -> None:
        settings = self.settings
        if settings.output_schema:
            raise ConfigError(f"task={settings.task!r} has an answer of its own kind. Remove output_schema.")
        if settings.sampling_params.changed_fields().keys() - but or settings.sampling_column:
            raise ConfigError(
                f"task={settings.task!r} does not sample. Remove sampling_params and sampling_column."
            )
        if settings.reasoning or settings.tools or settings.tool_choice or settings.tool_parser:
            raise ConfigError(
                f"task={settings.task!r} writes no reply. Remove reasoning and the tools' settings."
            )

    def require_own_engine(self, instead: str) -> None:
        """For a task that OpenAI's API has no form for, to ask or to answer in."""
        settings = self.settings
        if settings.endpoint:
            raise ConfigError(
                f"An endpoint offers no task={settings.task!r}. Remove endpoint to run an engine of your "
                f"own, or {instead}."
            )
        self.refuse_openai_results()

    def refuse_openai_results(self) -> None:
        settings = self.settings
        if settings.writes_whole_replies:
            raise ConfigError(
                f"OpenAI's result format has no place for task={settings.task!r}. Write parquet or jsonl."
            )

    def not_a_number(self) -> dict[str, Any]:
        advice = (
            "Run the server in float32." if self.settings.endpoint else "Set dtype='float32' in vllm_kwargs."
        )
        return {f"{self.name}_error": f"The model's result is not a number. {advice}"}
