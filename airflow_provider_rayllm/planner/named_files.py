"""The content of what the settings only name: a tokenizer, a config, or a row function's helpers."""

import logging
import sys
from collections.abc import Iterator
from typing import Any

from airflow_provider_rayllm.engines.models import hub
from airflow_provider_rayllm.engines.models.identity import fingerprint_files
from airflow_provider_rayllm.engines.models.sources import WEIGHT_SUFFIXES, kind_of, model_files
from airflow_provider_rayllm.errors import RayLLMError
from airflow_provider_rayllm.io.storage.paths import normalize
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.planner.fingerprint import CONTENT_OF
from airflow_provider_rayllm.spec import code
from airflow_provider_rayllm.spec.access import Access
from airflow_provider_rayllm.spec.step import Step

log = logging.getLogger(__name__)


def helper_marks(spec: Step) -> dict[str, str]:
    """They do not travel, so the copies on this process's path are the ones that the function gets."""
    if spec.row_function is None:
        return {}
    helpers = code.found_elsewhere(spec.row_function.files, sys.path)
    return {
        f"{CONTENT_OF}{name}, which the row function imports": code.digest(tree)
        for name, tree in sorted(code.essentials(helpers, "").items())
    }


def engine_marks(spec: Step, access: Access) -> dict[str, str]:
    marks = {}
    for name, source, revision in _named_by(spec.vllm_kwargs):
        if source == spec.model:
            continue
        try:
            marks[f"{CONTENT_OF}vllm_kwargs.{name}"] = _content(source, revision, access)
        except RayLLMError as error:  # the workers may have what the head node lacks
            log.warning("The job's driver cannot tell whether vllm_kwargs.%s has changed. %s", name, error)
    return marks


def _named_by(arguments: dict[str, Any]) -> Iterator[tuple[str, str, str | None]]:
    for name, revision in (
        ("tokenizer", arguments.get("tokenizer_revision")),
        ("hf_config_path", arguments.get("revision")),
        ("generation_config", arguments.get("revision")),
    ):
        if isinstance(source := arguments.get(name), str) and source not in ("", "auto", "vllm"):
            yield name, source, revision


def _content(source: str, revision: str | None, access: Access) -> str:
    if kind_of(source) == "hub":
        return hub.resolve(source, access, revision)[0]
    storage = Storage(access)
    files = model_files(normalize(source), storage)
    # The folder may be an adapter's or another model's, whose weights are not read for this.
    read = {name: file for name, file in files.items() if not name.endswith(WEIGHT_SUFFIXES)}
    return fingerprint_files(read or files, storage)
