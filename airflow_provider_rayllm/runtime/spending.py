"""What a job has spent on GPUs, and what its other rows would cost."""

from dataclasses import dataclass

from airflow_provider_rayllm.errors import RayLLMError
from airflow_provider_rayllm.status.summary import Projection, Summary


class BudgetSpentError(RayLLMError):
    retryable = False
    code = "budget_spent"


@dataclass(frozen=True)
class Budget:
    max_gpu_hours: float
    earlier_tries: list[Summary]

    def error(self, summary: Summary) -> BudgetSpentError | None:
        """If it is spent, and rows are left."""
        tries, rows_left = [*self.earlier_tries, summary], summary.rows_total - summary.rows_done
        # A try books the whole wait of the engines that it leaves warm, which the next one cuts short.
        hours = sum(one.gpu_seconds - one.idle_gpu_seconds for one in tries) / 3600
        if hours < self.max_gpu_hours or (summary.rows_total and not rows_left):
            return None
        rest = next(filter(None, (_gpu_hours_for(rows_left, one) for one in reversed(tries))), None)
        outlook = f"would take about {rest:.3g} more" if rest else "cannot be estimated yet"
        before = sum(one.gpu_seconds > 0 for one in self.earlier_tries)
        counted = (
            f" That includes {before} earlier tr{'y' if before == 1 else 'ies'} of this task run."
            * bool(before)
        )
        return BudgetSpentError(
            f"The job has used {hours:.3g} GPU-hours, and max_gpu_hours allows {self.max_gpu_hours:g}."
            f"{counted} "
            f"{summary.rows_done:,} of {summary.rows_total:,} rows are done and saved, and the other "
            f"{rows_left:,} {outlook}."
        )


def project(trial: Summary, rows_untried: int, gpu_hour_price: float | None) -> Projection | None:
    if not trial.rows_done:
        return None
    rows = trial.rows_total + rows_untried
    hours = _gpu_hours_for(rows, trial)
    return Projection(
        rows=rows,
        prompt_tokens=round(trial.prompt_tokens * rows / trial.rows_done),
        generated_tokens=round(trial.generated_tokens * rows / trial.rows_done),
        gpu_hours=hours and float(f"{hours:.3g}"),
        cost=hours and gpu_hour_price and float(f"{hours * gpu_hour_price:.3g}"),
    )


def _gpu_hours_for(rows: int, measured: Summary) -> float | None:
    """One start, and then the rows at the measured rate."""
    if not (measured.gpu_seconds and measured.rows_per_second and measured.engines):
        return None
    return measured.gpus * (measured.engine_start_seconds + rows / measured.rows_per_second) / 3600
