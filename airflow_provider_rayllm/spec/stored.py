"""A job's settings as a plan stores them."""

from typing import Any, Self

from pydantic import BaseModel, model_validator

from airflow_provider_rayllm.spec.selection import Selection
from airflow_provider_rayllm.spec.tables import may_be_stored


class _Checkpoints(BaseModel, extra="allow"):
    path: str | None
    cleanup_checkpoint: bool


class StoredJob(BaseModel, extra="allow"):
    """Types and no rules, so that whatever a release has accepted opens. Only a retry reads the others."""

    model: str
    input_path: str | list[str]
    input_column: str
    input_is_json: bool = False
    missing_input: str = "stale"
    output_column: str
    output_format: str
    output_table: dict[str, Any] | None = None
    overwrite: bool
    keep_replaced_days: float = 7
    max_failed_rows: int | float | None
    checkpoint_config: _Checkpoints
    checks: list[dict[str, Any]] = []
    publish: bool = True

    @model_validator(mode="after")
    def _forget_secrets(self) -> Self:
        """Earlier releases stored some of a catalog's. A retry takes them from the variables."""
        for part in (self.output_table, (self.model_extra or {}).get("input_options")):
            if part and isinstance(catalog := part.get("catalog"), dict):
                part["catalog"] = {name: one for name, one in catalog.items() if may_be_stored(name, one)}
        return self

    @property
    def is_gated(self) -> bool:
        """Whether a partition's files wait, out of sight, for checks or for an approval."""
        return bool(self.checks) or not self.publish

    @property
    def has_a_proxy(self) -> bool:
        stored = self.model_extra or {}
        return any(step.get("proxy") for step in (stored.get("output_columns") or {"": stored}).values())

    @property
    def selection(self) -> Selection:
        stored = self.model_extra or {}
        return Selection.parse({name: stored[name] for name in Selection.model_fields if name in stored})

    def of_step(self, column: str) -> dict[str, Any]:
        """The settings of the model, the prompt and the answer, among others."""
        stored = self.model_dump()
        return dict(stored["output_columns"][column]) if stored.get("output_columns") else stored

    @property
    def input_paths(self) -> list[str]:
        return [self.input_path] if isinstance(self.input_path, str) else self.input_path
