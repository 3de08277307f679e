"""The settings of a transform."""

from typing import Any, Self

from pydantic import model_validator

from airflow_provider_rayllm.io.storage.absolute import make_paths_absolute
from airflow_provider_rayllm.spec.base import Answers
from airflow_provider_rayllm.spec.inference import InferenceSpec


class TransformSpec(InferenceSpec):
    id_column: Answers[str | None] = None
    """Names each row for the checkpoint and for its seed."""

    @classmethod
    def _normalize(cls, data: dict[str, Any]) -> dict[str, Any]:
        for name in (name for name in ("checks", "publish") if data.get(name) is not None):
            raise ValueError(
                f"a transform hands each block on at once, so it cannot hold answers back. Remove {name}, or "
                "run the job over files, with the operator or `rayllm run`."
            )
        for name in (name for name in ("chunk", "explode") if data.get(name) not in (None, False)):
            raise ValueError(
                f"a transform gives one row for each that it gets. In the place of {name}, use Ray Data's "
                "flat_map, or run the job over files, with the operator or `rayllm run`."
            )
        return super()._normalize(data)

    @model_validator(mode="after")
    def _require_a_checkpoint_path(self) -> Self:
        if "checkpoint_config" in self.model_fields_set and self.checkpoint_config.path is None:
            raise ValueError("a transform has no output folder, so checkpoint_config needs a path")
        return self

    @model_validator(mode="after")
    def _refuse_a_proxy(self) -> Self:
        if any(step.proxy for step in self.steps):
            raise ValueError(
                "a proxy needs a sample of all rows first, and a transform sees one block at a time. Remove "
                "proxy, or run the job over files, with the operator or `rayllm run`."
            )
        return self

    def with_absolute_paths(self) -> Self:
        spec = self.model_copy(deep=True)
        make_paths_absolute(spec)
        return spec
