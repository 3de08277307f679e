"""Where the files of one partition lie. No checkpoint file ends in .parquet, .jsonl or .json."""

import re
from dataclasses import dataclass

from airflow_provider_rayllm.checkpoint.envelope import digest
from airflow_provider_rayllm.io.storage.paths import join, name_of, normalize

CHECKPOINT_FOLDER = "_rayllm"
# No other tool writes such names, which is how we know what we may replace.
_PART = re.compile(r"part-\d{6,}\.rayllm\.(parquet|jsonl)")


def shard_name(partition: str, number: int) -> str:
    """As people see it, and give it to ``rayllm retry``."""
    return f"{partition}/part-{number:06d}".lstrip("/")


def part_name(number: int, extension: str) -> str:
    return f"part-{number:06d}.rayllm{extension}"


STAGED = f"{CHECKPOINT_FOLDER}/staged/"


def staged_name(shard_key: str) -> str:
    """Where a shard's file waits while the files that it replaces are still published."""
    return f"{STAGED}{shard_key}.part"


def is_part(path: str) -> bool:
    return _PART.fullmatch(name_of(path)) is not None


@dataclass(frozen=True)
class Layout:
    folder: str
    """A partition's output folder."""

    @property
    def success(self) -> str:
        return join(self.folder, "_SUCCESS")

    @property
    def checkpoints(self) -> str:
        return join(self.folder, CHECKPOINT_FOLDER)

    @property
    def state(self) -> str:
        return join(self.checkpoints, "partition.state")

    @property
    def markers(self) -> str:
        return join(self.checkpoints, "shards")

    @property
    def runs(self) -> str:
        return join(self.checkpoints, "runs")

    @property
    def requests(self) -> str:
        return join(self.checkpoints, "requests")

    @property
    def calibrations(self) -> str:
        return join(self.checkpoints, "proxy")

    @property
    def bundles(self) -> str:
        return join(self.checkpoints, "documents")

    def plan(self, name: str) -> str:
        return join(self.checkpoints, f"{name}.plan")

    def marker(self, number: int, is_staged: bool = False) -> str:
        return join(self.markers, f"{number:06d}.{'staged' if is_staged else 'done'}")

    def failure(self, number: int) -> str:
        return join(self.markers, f"{number:06d}.failed")

    def chunks(self, checkpoint_path: str | None) -> str:
        if checkpoint_path is None:
            return join(self.checkpoints, "chunks")
        return join(normalize(checkpoint_path), f"_rayllm-{digest(self.folder)[:16]}")
