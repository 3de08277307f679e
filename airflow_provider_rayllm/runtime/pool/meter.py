"""Measures an attempt, and says what limited it."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from airflow_provider_rayllm.status.summary import Summary

_PHASES = ("planning", "waiting for resources", "starting the engine", "generating", "finishing")
_NOTHING_TO_GAIN_SECONDS = 5
_STARVED_ADVICE = {
    "reading": "The engine waited for input. Use Parquet, larger files, or a lower rows_per_shard.",
    "tokenizing": "The engine waited for token ids. Raise tokenizer_config.size, or use pool='actors'.",
    "the recordings": "The engine waited for sound. Keep the files near the workers, or add workers.",
    "the row function": "The engine waited for calls. Shorten what the function does between them.",
    "saving": "The engine waited for checkpoints. Raise checkpoint_frequency, or use faster storage.",
}
_FP8_ADVICE = (
    "FP8 would be faster on answers of this length, but changes them. Try a sample with "
    "vllm_kwargs={'quantization': 'fp8_per_tensor', 'kv_cache_dtype': 'fp8'}."
)
_FP8_PAYS_FROM_TOKENS = 64


@dataclass
class Gauges:
    """Running totals of one engine's life. Times are in seconds before the report, as clocks differ."""

    rows: int = 0
    unsaved_rows: int = 0
    generated_tokens: int = 0
    since_first_request: float | None = None
    since_last_result: float | None = None
    starved_seconds: dict[str, float] = field(default_factory=dict)
    cache_usage: float = 0.0
    requests_throttled: int = 0
    paced_seconds: float = 0.0
    cost: float = 0.0


class Meter:
    def __init__(self, on_cost: Callable[[], None] = lambda: None) -> None:
        """``on_cost`` is called whenever ``token_cost`` has risen."""
        self._on_cost, self.token_cost, self.uses_an_endpoint = on_cost, 0.0, False
        self._throttled, self._paced_seconds = 0, 0.0
        self.started_at, self._started = time.time(), time.monotonic()
        self.rows = self.unsaved_rows = self.generated_tokens = self.engine_restarts = self.engines_reused = 0
        self.engine_start_seconds, self.could_use_fp8 = 0.0, False
        self.accelerations: dict[str, str] = {}
        self.engines = Counter[str]()
        """How many are placed, and of those, how many are starting or serving."""
        self._stage, self._most_engines = "planning", 0
        self._first_request: float | None = None
        self._last_result = 0.0
        self._phases, self._phase = defaultdict[str, float](float), ("planning", self._started)
        self._starved = defaultdict[str, float](float)
        self._engine_seconds = self._cache_seconds = 0.0
        self._gpus = self._most_gpus = self._gpu_seconds = self._idle_gpu_seconds = 0.0
        self._gpus_since = self._started

    @property
    def phase(self) -> str:
        return self._phase[0]

    def enter_stage(self, stage: Literal["planning", "running", "finishing"]) -> None:
        self._stage = stage
        self._book_the_phase()

    @contextmanager
    def counting(self, activity: Literal["placed", "starting", "serving"]) -> Iterator[None]:
        self.engines[activity] += 1
        self._most_engines = max(self._most_engines, self.engines["serving"])
        self._book_the_phase()
        try:
            yield
        finally:
            self.engines[activity] -= 1
            self._book_the_phase()

    def _book_the_phase(self) -> None:
        """The time goes to what the job waits for, so an engine that starts during planning takes none."""
        (previous, since), now, name = self._phase, time.monotonic(), self._stage
        if name == "running":
            waiting = "starting the engine" if self.engines["placed"] else "waiting for resources"
            name = "generating" if self.engines["serving"] else waiting
        self._phases[previous] += now - since
        self._phase = name, now

    @contextmanager
    def holding(self, gpus: float) -> Iterator[None]:
        self._add_gpus(gpus)
        try:
            yield
        finally:
            self._add_gpus(-gpus)

    def _add_gpus(self, gpus: float) -> None:
        now = time.monotonic()
        self._gpu_seconds += self._gpus * (now - self._gpus_since)
        self._gpus, self._gpus_since = self._gpus + gpus, now
        self._most_gpus = max(self._most_gpus, self._gpus)

    def book_idle_time(self, gpus: float, seconds: float) -> None:
        """A job books the whole wait of the engines that it leaves, since no job is there when it ends.

        The one that takes them corrects that, so ``seconds`` can be negative.
        """
        self._idle_gpu_seconds += gpus * seconds

    @contextmanager
    def starting_an_engine(self) -> Iterator[None]:
        began = time.monotonic()
        with self.counting("starting"):
            yield
        if not self._most_engines:
            self.engine_start_seconds = time.monotonic() - began

    def add_engine(self) -> Callable[[Gauges | None], None]:
        """Returns the function that takes this engine's gauges, and ``None`` when it has ended."""
        previous, previous_at = Gauges(), time.monotonic()

        def record(gauges: Gauges | None) -> None:
            nonlocal previous, previous_at
            now = time.monotonic()
            self.unsaved_rows += (gauges.unsaved_rows if gauges else 0) - previous.unsaved_rows
            if gauges is None:
                return
            self.rows += gauges.rows - previous.rows
            self.generated_tokens += gauges.generated_tokens - previous.generated_tokens
            for cause, seconds in gauges.starved_seconds.items():
                self._starved[cause] += seconds - previous.starved_seconds.get(cause, 0)
            if gauges.since_first_request is not None:
                self._first_request = min(self._first_request or now, now - gauges.since_first_request)
                self._engine_seconds += now - previous_at
                self._cache_seconds += (now - previous_at) * gauges.cache_usage
            if gauges.since_last_result is not None and gauges.rows > previous.rows:
                self._last_result = max(self._last_result, now - gauges.since_last_result)
            self._throttled += gauges.requests_throttled - previous.requests_throttled
            self._paced_seconds += gauges.paced_seconds - previous.paced_seconds
            if gauges.cost > previous.cost:
                self.token_cost += gauges.cost - previous.cost
                self._on_cost()
            previous, previous_at = gauges, now

        return record

    @property
    def generating_seconds(self) -> float:
        return max(self._last_result - self._first_request, 1e-3) if self._first_request and self.rows else 0

    @property
    def rows_per_second(self) -> float:
        return self.rows / self.generating_seconds if self.rows else 0.0

    @property
    def is_rate_limited(self) -> bool:
        return self._paced_seconds > 0.2 * self._engine_seconds or self._throttled > 0.2 * self.rows

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def fill_in(self, summary: Summary) -> None:
        self._book_the_phase()
        self._add_gpus(0)
        summary.rows_per_second = round(self.rows_per_second, 2)
        summary.tokens_per_second = round(self.generated_tokens / (self.generating_seconds or 1), 1)
        summary.engine_start_seconds = round(self.engine_start_seconds, 1)
        summary.idle_gpu_seconds = round(max(0, self._idle_gpu_seconds), 1)
        summary.gpu_seconds = round(self._gpu_seconds + summary.idle_gpu_seconds, 1)
        summary.total_seconds, summary.engines_reused = round(self.seconds, 1), self.engines_reused
        summary.gpus, summary.accelerations = self._most_gpus, dict(self.accelerations)
        summary.first_request_at = (
            self._first_request and self.started_at + self._first_request - self._started
        )
        phases = sorted(self._phases, key=_PHASES.index)
        summary.seconds_by_phase = {name: round(self._phases[name], 1) for name in phases}
        summary.engines, summary.engine_restarts = self._most_engines, self.engine_restarts
        summary.requests_throttled = self._throttled
        if self.rows:
            summary.limited_by, summary.advice = self._diagnose()
            if summary.limited_by in ("the engine", "the KV cache") and self._fp8_would_pay(summary):
                summary.advice += f" {_FP8_ADVICE}"

    def _fp8_would_pay(self, summary: Summary) -> bool:
        """It speeds up writing, and not reading. With an FP8 cache, a shared start is read for every row."""
        writes_much = self.generated_tokens >= _FP8_PAYS_FROM_TOKENS * self.rows
        return self.could_use_fp8 and writes_much and 2 * summary.cached_tokens <= summary.prompt_tokens

    def _diagnose(self) -> tuple[str, str]:
        slowest = max(self._phases, key=self._phases.__getitem__)
        if self.engines_reused and self._phases[slowest] < _NOTHING_TO_GAIN_SECONDS:
            return "nothing", "The engines were warm, and no step took more than a few seconds."
        if slowest == "planning":
            return (
                slowest,
                "Most of the time went into reading the input. For rows, use Parquet and fewer files.",
            )
        if slowest == "finishing":
            return slowest, "Most of the time went into completing partitions. Use fewer, or faster storage."
        if slowest == "waiting for resources":
            return slowest, "Most of the time went into waiting for the cluster. Ask for less, or add nodes."
        if self.is_rate_limited:
            return "the endpoint's rate limit", (
                f"The service throttled {self._throttled:,} call(s), and let {self.rows_per_second:,.1f} "
                "rows a second through. Only a higher limit at the service makes the job faster."
            )
        if slowest == "starting the engine" and not self.uses_an_endpoint:
            return slowest, (
                "The engine took longer to start than to answer. Give one task more partitions, "
                "or set keep_warm on a cluster that stays."
            )
        cause = max(self._starved, key=self._starved.__getitem__, default=None)
        if cause and self._starved[cause] > 0.2 * self._engine_seconds:
            return cause, _STARVED_ADVICE[cause]
        if self.uses_an_endpoint:
            return "the endpoint", "The job waited for replies. To go faster, raise endpoint.max_concurrency."
        if self._cache_seconds > 0.85 * self._engine_seconds:
            return "the KV cache", (
                "The engine's cache was full. Raise num_workers, or tensor_parallel_size in vllm_kwargs."
            )
        return "the engine", "The engine always had rows to work on. To go faster, raise num_workers."
