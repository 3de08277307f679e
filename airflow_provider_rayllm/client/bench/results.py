"""What a benchmark found, as JSON or as a table."""

from typing import Any, Self

from pydantic import BaseModel, Field, computed_field

from airflow_provider_rayllm.client.bench.legs import SYSTEMS, Leg, Measurement
from airflow_provider_rayllm.status.summary import Summary


class LegResult(BaseModel):
    name: str
    system: str
    error: str | None = None
    rows: int = 0
    prompt_tokens: int = 0
    generated_tokens: int = 0
    cached_tokens: int | None = None
    engines: int = 0
    rows_per_second: float = 0.0
    """From the first request to the last result."""
    tokens_per_second: float = 0.0
    startup_seconds: float = 0.0
    """From the start of the leg's process to the first request."""
    total_seconds: float
    """From the start of the leg's process to its end."""
    log: str
    settings: dict[str, Any]
    summary: Summary | None = None

    @property
    def questions(self) -> int:
        """For each row."""
        return len(self.settings.get("output_columns", ())) or 1

    @classmethod
    def of(cls, leg: Leg, outcome: Measurement | str, started: float, ended: float, log: str) -> Self:
        """``outcome`` is what the leg measured, or why it failed."""
        if isinstance(outcome, str):
            figures: dict[str, Any] = {"error": outcome}
        else:
            seconds = outcome.last_result_at - outcome.first_request_at
            figures = {name: value for name, value in outcome if name in cls.model_fields} | {
                "rows_per_second": round(outcome.rows / seconds, 3),
                "tokens_per_second": round(outcome.generated_tokens / seconds, 1),
                "startup_seconds": round(outcome.first_request_at - started, 1),
            }
        settings = leg.spec.changed_fields() | ({"batch_size": leg.batch_size} if leg.batch_size else {})
        for scratch in ("input_path", "output_path"):
            del settings[scratch]
        total = round(ended - started, 1)
        return cls(
            name=leg.name, system=leg.system, total_seconds=total, log=log, settings=settings, **figures
        )


class Results(BaseModel):
    workload: str
    rows: int
    generated_tokens: int | None
    """What every leg must generate, unless the model decides when an answer ends."""
    machine: dict[str, str]
    legs: list[LegResult] = Field(default_factory=list)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def problems(self) -> list[str]:
        """Why the figures cannot be compared: a leg failed, or did other work than the rest."""
        found = [f"{leg.name} failed: {leg.error} (log: {leg.log})" for leg in self.legs if leg.error]
        finished = [leg for leg in self.legs if not leg.error]
        for leg in finished:
            for unit, done, expected in (
                ("rows", leg.rows, self.rows),
                ("generated tokens", leg.generated_tokens, self.generated_tokens),
            ):
                if expected is not None and done != expected:
                    found.append(f"{leg.name} did other work: {done:,} {unit}, not {expected:,}")
            alike = next(other for other in finished if other.questions == leg.questions)
            if leg.prompt_tokens != alike.prompt_tokens:
                found.append(
                    f"{leg.name} did other work: {leg.prompt_tokens:,} prompt tokens, where "
                    f"{alike.name} had {alike.prompt_tokens:,}"
                )
        return found

    def to_table(self) -> str:
        finished = [leg for leg in self.legs if not leg.error]
        machine = ", ".join(f"{name} {value}" for name, value in self.machine.items())
        lines = [f"{self.workload}: {self.rows:,} rows on {machine}", ""]
        if finished:
            lines += [*_aligned(_cells(finished)), ""]
        if finished and not self.problems:
            tokens = f"{finished[0].prompt_tokens:,} prompt tokens"
            if self.generated_tokens:
                tokens += f" and {self.generated_tokens:,} generated"
            first, others = finished[0], [leg for leg in finished if leg.questions != finished[0].questions]
            legs = f"Every leg of {first.questions} question(s)" if others else "Every leg"
            lines.append(f"{legs} did the same work: {tokens}.")
            for leg in others:
                times = leg.rows_per_second / first.rows_per_second
                lines.append(f"{first.name} took {times:.2f} x the time of {leg.name}.")
        return "\n".join([*lines, *self.problems])


def _cells(legs: list[LegResult]) -> list[list[str]]:
    scripts = [leg for leg in legs if SYSTEMS[leg.system] in ("bare_vllm", "sentence_transformer")]
    baselines = scripts[:2] or legs[-1:]
    ratios = [f"x {baseline.name}" for baseline in baselines]
    rows = [["leg", "rows/s", *ratios, "tokens/s", "start-up s", "total s", "cached", "engines"]]
    for leg in legs:
        rows.append(
            [
                leg.name,
                f"{leg.rows_per_second:,.1f}",
                *(f"{leg.rows_per_second / baseline.rows_per_second:.2f}" for baseline in baselines),
                f"{leg.tokens_per_second:,.0f}",
                f"{leg.startup_seconds:.0f}",
                f"{leg.total_seconds:.0f}",
                "-" if leg.cached_tokens is None else f"{leg.cached_tokens / max(leg.prompt_tokens, 1):.0%}",
                str(leg.engines),
            ]
        )
    return rows


def _aligned(rows: list[list[str]]) -> list[str]:
    first, *others = (max(len(cell) for cell in column) for column in zip(*rows, strict=True))
    return ["  ".join([name.ljust(first), *map(str.rjust, cells, others)]) for name, *cells in rows]
