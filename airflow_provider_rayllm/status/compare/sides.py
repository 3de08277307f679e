"""Opens the two runs of a comparison, with what is known of them beside their rows."""

from dataclasses import dataclass, field

from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.io.storage.router import map_calls
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.spec.engine import TokenPrices
from airflow_provider_rayllm.status.answers.files import PlannedOutput
from airflow_provider_rayllm.status.answers.run_answers import (
    Answers,
    answers_in,
    open_partition,
    replaced_by,
    together,
)
from airflow_provider_rayllm.status.overview import Overview, read_overview
from airflow_provider_rayllm.status.runs import Run, read_runs


@dataclass
class OpenedRun:
    answers: Answers
    model: str | None = None
    """As it was named. The settings have only its fingerprint."""
    token_prices: TokenPrices | None = None
    runs: list[Run] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def open_runs(storage: Store, a: str, b: str | None, column: str) -> tuple[OpenedRun, OpenedRun]:
    """Without ``b``, the run that ``a`` replaces, and ``a``."""
    overview, outputs = _open(storage, a, column)
    if b is not None:
        return _present(storage, overview, outputs), _present(storage, *_open(storage, b, column))
    root, pairs = overview.summary.output_path, zip(outputs, overview.partitions, strict=True)
    if not (parts := list(filter(None, map_calls(lambda pair: replaced_by(*pair), pairs)))):
        raise ConfigError(
            f"{root} keeps no answers of a run with other settings. They stay for keep_replaced_days after a "
            "run with overwrite. To compare it with another output, name that too."
        )
    replaced = OpenedRun(together(f"the run that {root} replaces", parts))
    return replaced, _present(storage, overview, outputs)


def _open(storage: Store, path: str, column: str) -> tuple[Overview, list[PlannedOutput]]:
    overview = read_overview(storage, path)
    outputs = map_calls(lambda partition: open_partition(storage, partition, column), overview.partitions)
    for partition, output in zip(overview.partitions, outputs, strict=True):
        if output is None:
            raise ConfigError(f"The checkpoints of {partition.layout.folder} are damaged. Run its job again.")
        if not column and len(output.plan.columns) > 1:
            names = ", ".join(output.plan.columns)
            raise ConfigError(f"{path} has several answers. Choose one of {names} with --column.")
    return overview, list(filter(None, outputs))


def _present(storage: Store, overview: Overview, outputs: list[PlannedOutput]) -> OpenedRun:
    summary, partitions = overview.summary, overview.partitions
    spec = outputs[-1].plan.spec.of_step(outputs[-1].answer)
    root, warnings = summary.output_path, []
    if overview.rows_written < summary.rows_total:
        written = f"{overview.rows_written:,} of its {summary.rows_total:,} rows"
        warnings.append(f"{root} is unfinished: only {written} are written, and those are compared.")
    if any(one.has_unpublished_files for one in partitions):
        warnings.append(f"{root} has answers that are not published yet. Those are the ones compared.")
    if len({output.plan.fingerprint for output in outputs}) > 1:
        warnings.append(f"The partitions of {root} differ in their settings. Those of the last are shown.")
    prices = (spec.get("endpoint") or {}).get("token_prices")
    return OpenedRun(
        together(root, list(map(answers_in, outputs))),
        spec["model"],
        prices and TokenPrices.parse(prices),
        read_runs(storage, root, partitions),
        warnings,
    )
