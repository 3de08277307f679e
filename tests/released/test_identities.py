"""A table job goes on with its snapshot only while it has the identity that its release stored."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from pydantic import create_model

from airflow_provider_rayllm.planner import job_identity
from airflow_provider_rayllm.planner.job_identity import identity_of
from tests.released.fingerprints import job_with


def with_a_new_setting(settings, path, value):
    """As a later release would have them, with the setting in the group at ``path``."""
    if path:
        inner = with_a_new_setting(getattr(settings, path[0]), path[1:], value)
        changes, field = {path[0]: inner}, {path[0]: (type(inner), None)}
    else:
        changes, field = {"novel": value}, {"novel": (int, 7)}
    later = create_model("Later", __base__=type(settings), **field)
    return later.model_construct(settings.model_fields_set, **dict(settings) | changes)


@pytest.mark.parametrize(
    "snapshot", sorted(Path(__file__).parent.glob("identities-*.json")), ids=lambda p: p.stem
)
def test_each_identity_is_as_released(snapshot):
    released = json.loads(snapshot.read_text())
    assert {case: identity_of(job_with(**json.loads(case))) for case in released} == released


@pytest.mark.parametrize(
    "path", [[], ["sampling_params"], ["sampling_params", "structured_outputs"], ["prompt_config"]]
)
def test_a_new_setting_counts_only_once_it_is_changed(monkeypatch, path):
    monkeypatch.setattr(job_identity, "_OF_ONE_JOB", {*job_identity._OF_ONE_JOB, "novel"})
    job = job_with(sampling_params={"structured_outputs": {"regex": "a"}}, prompt_config={"prefix": "p"})
    default, changed = (
        identity_of(replace(job, steps=(with_a_new_setting(job.step, path, value),))) for value in (7, 8)
    )
    assert identity_of(job) == default != changed


def test_each_later_setting_that_changes_answers_makes_another_job():
    later = [
        {},
        {"chunk": {"tokens": 9}},
        {"chunk": {}},
        {"explode": True},
        {"language": "de"},
        {"input_options": {"null_values": []}},
        {"output_schema": {"type": "string"}},
        {"output_columns": {"a": {}}},
        {"output_columns": {"b": {}}},
        {"output_columns": {"a": {"when": [("q", "=", "x")]}}},
        {"output_columns": {"a": {"sampling_params": {"n": 2}}}},
    ]
    assert len({identity_of(job_with(**one)) for one in later}) == len(later)
