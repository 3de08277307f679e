"""What a job has spent, and what its other rows would cost."""

from dataclasses import dataclass, field
from typing import Self

from airflow_provider_rayllm.errors import RayLLMError
from airflow_provider_rayllm.spec.engine import TokenPrices
from airflow_provider_rayllm.spec.job import Job
from airflow_provider_rayllm.status.summary import Projection, RowCounts, Summary


class BudgetSpentError(RayLLMError):
    retryable = False
    code = "budget_spent"


@dataclass(frozen=True)
class Budget:
    max_gpu_hours: float | None
    earlier_tries: list[Summary]
    max_cost: float | None = None
    gpu_hour_price: float | None = None

    def is_spent_by(self, token_cost: float) -> bool:
        """Quick enough for every report of a worker."""
        return bool(self.max_cost and self._cost_of(self.earlier_tries) + token_cost >= self.max_cost)

    def error(self, summary: Summary) -> BudgetSpentError | None:
        """If it is spent, and rows are left."""
        tries, rows_left = [*self.earlier_tries, summary], summary.rows_total - summary.rows_done
        if summary.rows_total and not rows_left:
            return None
        hours, cost = _gpu_hours_of(tries), self._cost_of(tries)
        rest = next(filter(None, (_gpu_hours_for(rows_left, one) for one in reversed(tries))), None)
        if self.max_gpu_hours and hours >= self.max_gpu_hours:
            spent = f"used {hours:.3g} GPU-hours, and max_gpu_hours allows {self.max_gpu_hours:g}"
        elif self.max_cost and cost >= self.max_cost:
            spent = f"cost {_rounded(cost):g}, and max_cost allows {self.max_cost:g}"
            rows = sum(one.rows_generated + one.rows_deduplicated for one in tries)
            rest = rest * (self.gpu_hour_price or 0) if rest else rows and cost * rows_left / rows
        else:
            return None
        outlook = f"would take about {_rounded(rest):g} more" if rest else "cannot be estimated yet"
        before = sum(bool(one.gpu_seconds or one.cost) for one in self.earlier_tries)
        counted = (
            f" That includes {before} earlier tr{'y' if before == 1 else 'ies'} of this task run."
            * bool(before)
        )
        return BudgetSpentError(
            f"The job has {spent}.{counted} "
            f"{summary.rows_done:,} of {summary.rows_total:,} rows are done and saved, and the other "
            f"{rows_left:,} {outlook}."
        )

    def _cost_of(self, tries: list[Summary]) -> float:
        tokens = sum(one.token_cost if one.gpu_seconds else one.cost or 0 for one in tries)
        return tokens + _gpu_hours_of(tries) * (self.gpu_hour_price or 0)


@dataclass(frozen=True)
class Prices:
    gpu_hour: float | None = None
    tokens: dict[str, TokenPrices] = field(default_factory=dict)
    """By column. An endpoint is paid for the prompt of each of a row's answers, which these include."""

    @classmethod
    def of(cls, job: Job) -> Self:
        tokens = {
            step.output_column: prices.model_copy(update={"input": prices.input * step.sampling_params.n})
            for step in job.steps
            if step.endpoint and (prices := step.endpoint.token_prices)
        }
        has_engines = any(step.proxy or not step.endpoint for step in job.steps)
        return cls(job.budget.gpu_hour_price if has_engines else None, tokens)

    def fill_in(self, summary: Summary, token_cost: float) -> None:
        if self.gpu_hour or self.tokens or token_cost:
            summary.cost = round(token_cost + summary.gpu_seconds / 3600 * (self.gpu_hour or 0), 9)
            summary.token_cost = round(token_cost, 9)

    def project(self, trial: Summary, rows_untried: int) -> None:
        if not trial.rows_done:
            return
        rows = trial.rows_total + rows_untried

        def scaled(part: RowCounts, prices: TokenPrices | None) -> Projection:
            read, written = (
                round(one * rows / part.rows_done) for one in (part.prompt_tokens, part.generated_tokens)
            )
            cost = _rounded(prices.of(read, written)) if prices else None
            return Projection(rows=rows, prompt_tokens=read, generated_tokens=written, cost=cost)

        for name, column in trial.columns.items():
            column.projection = scaled(column, self.tokens.get(name)) if column.rows_done else None
        whole = trial.projection = scaled(
            trial, None if trial.columns else next(iter(self.tokens.values()), None)
        )
        hours = _gpu_hours_for(rows, trial)
        costs = [whole.cost, *(one.projection.cost for one in trial.columns.values() if one.projection)]
        known = [
            cost for cost in (*costs, hours and self.gpu_hour and hours * self.gpu_hour) if cost is not None
        ]
        whole.gpu_hours, whole.cost = hours and _rounded(hours), _rounded(sum(known)) if known else None


def _rounded(number: float) -> float:
    return float(f"{number:.3g}")


def _gpu_hours_of(tries: list[Summary]) -> float:
    # A try books the whole wait of the engines that it leaves warm, which the next one cuts short.
    return sum(one.gpu_seconds - one.idle_gpu_seconds for one in tries) / 3600


def _gpu_hours_for(rows: int, measured: Summary) -> float | None:
    """One start, and then the rows at the measured rate."""
    if not (measured.gpu_seconds and measured.rows_per_second and measured.engines):
        return None
    return measured.gpus * (measured.engine_start_seconds + rows / measured.rows_per_second) / 3600
