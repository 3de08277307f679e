"""When finished rows are made durable."""

from typing import ClassVar

from pydantic import Field, PositiveFloat, PositiveInt

from airflow_provider_rayllm.spec.base import PathText, Settings, Steers


class CheckpointConfig(Settings):
    """When and where finished rows are saved."""

    positional: ClassVar[tuple[str, ...]] = (
        "path",
        "checkpoint_frequency",
        "resume_from_checkpoint",
        "cleanup_checkpoint",
    )

    path: PathText | None = None
    """Where finished rows wait until their shard is published. By default, ``_rayllm/`` in each partition's
    output folder. Rows saved under one path are not found under another."""
    checkpoint_frequency: PositiveInt = 1000
    """An engine saves its finished rows once it has this many."""
    resume_from_checkpoint: bool = True
    """``False`` answers every row again, on every try."""
    cleanup_checkpoint: bool = True
    """Delete saved rows once they are in the output. A rerun stays free."""
    checkpoint_interval: PositiveFloat = 10.0
    """An engine also saves its finished rows after this many seconds."""


class CheckpointSettings(Settings):
    checkpoint_config: Steers[CheckpointConfig] = Field(default_factory=CheckpointConfig)
    """When and where finished rows are saved."""
