"""Measures a partition's answers, a file at a time, and tells which rows fail a check."""

from pydantic import TypeAdapter

from airflow_provider_rayllm.checkpoint.files import PartitionFiles
from airflow_provider_rayllm.checks.accuracy import Accuracy
from airflow_provider_rayllm.checks.drift import Drift
from airflow_provider_rayllm.checks.measure import Measure
from airflow_provider_rayllm.checks.share import Share
from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.spec.checks import AccuracyCheck, Check, ShareCheck

_CHECKS = TypeAdapter(list[Check])


def measures_of(files: PartitionFiles) -> list[Measure]:
    """For the checks of its plan, in the order of their results. Refuses one that cannot be measured."""
    return [_measure_of(check, files) for check in _CHECKS.validate_python(files.plan.spec.checks)]


def _measure_of(check: Check, files: PartitionFiles) -> Measure:
    try:
        if isinstance(check, ShareCheck):
            return Share(check, files)
        return Accuracy(check, files) if isinstance(check, AccuracyCheck) else Drift(check, files)
    except ConfigError as error:
        raise ConfigError(f"The check {check.name!r} cannot measure {files.layout.folder}. {error}") from None
