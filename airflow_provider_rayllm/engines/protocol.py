"""The little that the stages need from an engine."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from airflow_provider_rayllm.errors import RayLLMError, RowError
from airflow_provider_rayllm.spec.access import Access
from airflow_provider_rayllm.spec.engine import EngineSettings
from airflow_provider_rayllm.spec.sampling import SamplingParams

if TYPE_CHECKING:
    import numpy as np

    from airflow_provider_rayllm.engines.models.adapters import Adapter
    from airflow_provider_rayllm.io.media.expected import Expected

    Vector = list[float] | np.ndarray

Message = dict[str, Any]
Tokens = tuple[int, ...]
VECTOR = "embed"
"""The `EngineNeeds.pooling` that gives an embedding. Any other gives scores."""
SAMPLE_RATE, PIECE_SECONDS = 16_000, 30
"""Of the sound that Whisper hears at once."""
ON = "on"
_NAME_OTHER_MODELS = ("tokenizer", "hf_config_path", "speculative_config", "trust_remote_code")


def state_of(why_off: str | None) -> str:
    """Of a speed-up, for the log and the summary."""
    return f"off: {why_off}" if why_off else ON


class EngineDiedError(RayLLMError):
    """The engine answers no more requests, and has to be replaced."""


@dataclass(frozen=True, slots=True)
class Options:
    """What is asked of an answer beside its sampling, under OpenAI's names where it has them."""

    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    tool_parser: str | None = None
    separate_reasoning: bool = False
    reasoning_effort: str | None = None
    verbosity: str | None = None
    dimensions: int | None = None
    labels: tuple[str, ...] = ()
    """In place of text, a generative model gives the probability that its answer starts with each."""

    @property
    def may_call(self) -> bool:
        return bool(self.tools) and self.tool_choice != "none"

    @property
    def forces_a_call(self) -> bool:
        return self.tool_choice not in (None, "auto", "none")

    @property
    def template_arguments(self) -> dict[str, Any]:
        """What the chat template is told of these."""
        arguments = {
            "tools": self.tools,
            "reasoning_effort": self.reasoning_effort,
            "verbosity": self.verbosity,
        }
        return {name: value for name, value in arguments.items() if value is not None}


NO_OPTIONS = Options()


class TokenIds(list[int]):
    """A prompt's tokens, where the tokenize stage has more to tell of them. It may run in another process."""

    is_cut = False
    labels: tuple[Tokens, ...] = ()
    """Those of `Options.labels`, as they would follow this prompt."""


class PairIds(TokenIds):
    """The tokens of two texts, for a model that gives those of the second another token type."""

    second_at: int


@dataclass(slots=True)
class Request:
    """Exactly one of ``text`` and ``messages`` is set. The stages fill in the rest."""

    sampling: SamplingParams
    text: str | None = None
    messages: list[Message] | None = None
    """Content is text, or a list of parts. An image's part is ``{"type": "image"}``."""
    query: str | None = None
    """The first text of a pair, whose second is ``text``."""
    chat_if_possible: bool = False
    """``text`` becomes the user's message if the model has a chat template."""
    chat_template: str | None = None
    """The job's own. A row can never supply one."""
    chat_template_kwargs: dict[str, Any] | None = None
    """The job's, and on top of them the row's own, such as ``tools``."""
    options: Options = NO_OPTIONS
    seed: int | None = None
    adapter_name: str | None = None
    image_sources: list[Any] = field(default_factory=list)
    """What the row holds for each image part, in order."""
    expected: Expected | None = None
    """The files that ``key`` stands for."""
    key: bytes | None = None
    """Equal for equal requests of one step, whatever their ``max_tokens``."""
    step: int = 0
    """The number of the job's step that asks it."""
    pieces: Sequence[str] = ()
    """``text`` or the last message, as the template's words and the row's texts in turn. Only a job that
    truncates has them, and without them all of it is the row's."""
    sound: np.ndarray | None = None
    """A piece of a recording, which ``text`` then only names."""
    language: str | None = None
    """To write ``sound`` down in. Without one, the answer is `Completion.heard`."""

    adapter: Adapter | None = None
    images: list[Any] = field(default_factory=list)
    """PIL images."""
    token_ids: list[int] | None = None
    is_cut: bool = False
    """``token_ids`` lack some of the row's text."""


@dataclass(slots=True)
class Candidate:
    token_id: int | None
    token: str | None
    logprob: float
    rank: int | None
    chosen: bool
    """Whether this is the token that stands at the position."""


Logprobs = list[list[Candidate]]
"""The candidates at each position, in any order. The first position of a prompt has none."""


@dataclass(slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    """JSON text."""


@dataclass(slots=True)
class Choice:
    text: str
    finish_reason: str
    generated_tokens: int
    logprobs: Logprobs | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    whole_text: str | None = None
    """All that the model wrote, if a parser here has taken thinking or calls out of ``text``."""
    problem: str | None = None
    """Why this answer must not pass as good."""


@dataclass(frozen=True, slots=True)
class Heard:
    language: str
    certainty: float = 1.0
    no_speech: float = 0.0
    """How likely it is that nobody speaks."""


@dataclass(slots=True)
class Completion:
    prompt_tokens: int
    choices: list[Choice] = field(default_factory=list)
    cached_tokens: int = 0
    prompt_logprobs: Logprobs | None = None
    embedding: Vector | None = None
    further_embeddings: Sequence[Vector] = ()
    """For the other inputs of a row that has several."""
    warnings: Sequence[str] = ()
    scores: Sequence[float] = ()
    """One for each of `Options.labels`, or each output of the model's head. Of sound, the mean logprob."""
    label_share: float = 1.0
    """At most this likely is an answer that starts with any of `Options.labels`."""
    heard: Heard | None = None

    @property
    def dimensions(self) -> int:
        return 0 if self.embedding is None else len(self.embedding)


@dataclass(frozen=True)
class EngineLimits:
    max_sequences: int
    """How many requests the engine works on at once."""
    max_model_len: int | None = None
    cache_tokens: int | None = None
    embedding_size: int | None = None
    tokenizes_itself: bool = False
    """It takes text and messages, so the tokenize stage is left out."""
    times_out_itself: bool = False
    """It bounds each request and each wait, so its silence is no stall."""
    batch_rows: int | None = None
    """If set, it is a `BatchEngine`, and takes up to this many requests in a call."""
    could_use_fp8: bool = False
    """Its GPU computes in FP8, and its model is large and still in 16 bits."""
    accelerations: Mapping[str, str] = field(default_factory=dict)
    """Each has a `state_of`."""
    warnings: Sequence[str] = ()


@dataclass
class EngineLoad:
    """Kept up to date by the engine."""

    last_progress: float = 0.0
    """``time.monotonic()`` of the latest token, so that one long answer is not taken for a stall."""
    cache_usage: float = 0.0
    requests_throttled: int = 0
    paced_seconds: float = 0.0
    """How long calls were held back, to stay within a service's rate limit."""
    cost: float = 0.0
    """Of the tokens so far, if they have a price."""


@dataclass(frozen=True)
class EngineNeeds:
    """What a job's requests need of an engine, and what can only be chosen at its start."""

    pooling: str | None = None
    """vLLM's name for how the prompt's states are pooled. ``None`` for an engine that generates."""
    context_may_shrink: bool = False
    """No answer depends on the context's length, so that can be what the cache holds."""
    dry: bool = False
    reasoning: bool | str = False
    """As the setting. The engine holds a structured answer's grammar back until the thinking ends."""
    max_logprobs: int | None = None
    """Only if that is above vLLM's own limit."""
    prompt_logprobs: bool = False
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    max_images: int = 0
    speech: bool = False
    max_loras: int = 0
    max_lora_rank: int | None = None


@dataclass(frozen=True)
class EncoderModel:
    """What the encoder engine is to do with a model, as that model's files say."""

    pooling: str
    """``mean`` or ``first`` of the tokens' states, or the model's ``head``."""
    activation: str | None
    """``normalize``, ``softmax`` or ``sigmoid``."""
    max_model_len: int
    lowers_case: bool
    unpooled_prompt: str = ""
    """Every text starts with it, and its tokens are left out of the pooling."""


@dataclass(frozen=True)
class EngineSetup:
    """All that an engine is made from. `runtime.pool.matching` says which jobs can share one."""

    settings: EngineSettings
    access: Access
    needs: EngineNeeds = EngineNeeds()
    gpus: float = 0
    """0 on a CPU. Below 1, the engine's share of one GPU."""
    executor: str | None = None
    revision: str | None = None
    """The hub commit that the job planned with, so that every worker loads the same weights."""
    weight_bytes: int | None = None
    grammar_context_bytes: int | None = None
    """Set if every answer follows a grammar: what the model's whole context takes of the cache."""
    cpus: float | None = None
    workers: int = 1
    """On a CPU, an engine without ``cpus`` takes its share of the cores among this many."""
    encoder: EncoderModel | None = None
    """Set for a job that the encoder engine takes from vLLM."""
    fingerprint: str | None = None
    """Of the model's files."""
    default_prompt: str = ""
    """The model's own, which the tokenize stage puts before each plain text."""

    @property
    def hub_token(self) -> str | None:
        """The job's, if the engine may have to read from the hub. A warm engine keeps it."""
        arguments = self.settings.vllm_kwargs
        may_read = self.revision or any(arguments.get(name) for name in _NAME_OTHER_MODELS)
        return self.access.secrets.hf_token if may_read else None


class Engine(Protocol):
    limits: EngineLimits
    """``tokenizes_itself`` is valid at once, the rest once started."""
    load: EngineLoad

    async def start(self, warm_up: Request) -> None:
        """Raise `ConfigError` if no other try could start it, or if it refuses requests like ``warm_up``.

        It is started again for each further step and job, and then only checks ``warm_up``.
        """

    async def reset(self) -> None:
        """Between jobs: drop all but the weights and the prefix cache. It raises or hangs if it is unwell."""

    async def answer(self, request: Request) -> Completion:
        """Raise `RowError` for a request that is refused, and `EngineDiedError` only if the engine is dead.

        Any other error is neither the row's fault nor cured by a restart. Cancelling ends the request.
        """

    def tokens_so_far(self, request: Request) -> int | None:
        """Rises while ``request``, which is in `answer`, makes tokens. ``None`` if it cannot tell.

        It stands still while a healthy request waits for a place in the batch, or for its prompt to be read.
        """

    async def close(self) -> None: ...


class BatchEngine(Engine, Protocol):
    """One that is so fast that a task and a timer for each request would be most of a job's time."""

    async def answer_batch(self, requests: Sequence[Request]) -> list[Completion | RowError]:
        """As `answer`, but a refusal stands in the place of its request's completion."""
