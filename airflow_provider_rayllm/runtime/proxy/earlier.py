"""Finds a classifier that an earlier day has trained."""

from collections.abc import Iterator, Sequence

from airflow_provider_rayllm.checkpoint.calibrations import Calibration, read_calibrations
from airflow_provider_rayllm.checkpoint.layout import Layout
from airflow_provider_rayllm.io.partitions import natural_order
from airflow_provider_rayllm.io.storage.paths import join, normalize
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.status.answers.earlier import partitions_before
from airflow_provider_rayllm.status.partitions import PartitionStatus, checkpointed_folders

_MOST_FOLDERS, _STILL_FITS = 10, 0.85


def earlier_training(
    storage: Store, partition: str, own: Layout, reuse_from: Sequence[str], made_with: str
) -> Calibration | None:
    """The latest with these settings, unless that day's rows had drifted from its training."""

    def layouts() -> Iterator[Layout]:
        # These go first, since only they can tell that the training in reuse_from no longer fits.
        yield from (
            one.layout for one in partitions_before(storage, PartitionStatus(partition, own, "running", None))
        )
        for path in map(normalize, reuse_from):
            names = sorted(checkpointed_folders(storage, path), key=natural_order, reverse=True)
            yield from (Layout(join(path, name)) for name in names[:_MOST_FOLDERS])

    for _, found in (one for layout in layouts() for one in read_calibrations(storage, layout)):
        if found and found.made_with == made_with:
            return found if found.rule and found.check.share >= _STILL_FITS * found.first_share else None
    return None
