"""A transform's checkpoint, without Ray."""

import shutil
from collections import namedtuple
from pathlib import Path

import pyarrow as pa
import pytest

from airflow_provider_rayllm.errors import ConfigError, StaleOutputError
from airflow_provider_rayllm.planner.model import resolve_model
from airflow_provider_rayllm.runtime.transform.checkpoint import KEY, Checkpoint
from airflow_provider_rayllm.runtime.transform.columns import found_by
from airflow_provider_rayllm.runtime.transform.intake import VLLMIntake
from airflow_provider_rayllm.runtime.transform.rows import RowKeys
from airflow_provider_rayllm.runtime.transform.spec import TransformSpec
from airflow_provider_rayllm.runtime.transform.steps import _make_plans
from airflow_provider_rayllm.spec.access import Access
from airflow_provider_rayllm.tasks.columns import answer_schema

# Written by the first release, from ROWS. Later releases must resume from it, so never write it again.
FORMAT_1 = Path(__file__).with_name("checkpoint_format_1")
ROWS = [{"q": "é"}, {"q": "é"}, {"q": [{"role": "user", "content": "Hi", "name": None}]}, {"q": b"\xff"}]


Asked = namedtuple("Asked", "spec model")


def plan(path, **changes):
    settings = {"model": "served", "endpoint": "http://llm.test/v1", "input_column": "q", **changes}
    spec = TransformSpec.parse(
        {"sampling_params": {"seed": 1}, "checkpoint_config": {"path": str(path)}, **settings}
    )
    return Asked(spec, resolve_model(spec, Access()))


def keys(rows=ROWS):
    return list(map(RowKeys(count_equal_rows=True).next, rows))


def save(of, **columns):
    checkpoint, schema = Checkpoint(*of), answer_schema(of.spec)
    checkpoint.begin(resume=True)
    rows = [{of.spec.output_column: f"answer {number}", **columns} for number in range(len(ROWS))]
    checkpoint.save(pa.Table.from_pylist(rows, schema).append_column(KEY, pa.array(keys())))


def saved(of, resume=True):
    answers = Checkpoint(*of).begin(resume)
    found = answers.read(answers.latest(keys()))
    return [
        text
        for _, text in sorted(
            pair for _, rows, table in found for pair in zip(rows, table[0].to_pylist(), strict=True)
        )
    ]


def test_a_checkpoint_of_format_1_still_resumes(tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "saved")
    assert saved(plan(folder)) == [f"answer {number}" for number in range(4)]


def test_a_checkpoint_stays_known_as_the_first_releases_until_it_is_replaced(tmp_path, caplog):
    folder = shutil.copytree(FORMAT_1, tmp_path / "saved")
    for resume in (True, True, False, True):
        Checkpoint(*plan(folder)).begin(resume)
    assert caplog.text.count("is of the first release") == 2


@pytest.mark.parametrize("change", [{"model": "other"}, {"template": "Q: {input}"}, {"id_column": "id"}])
def test_other_settings_are_refused_until_the_checkpoint_is_replaced(tmp_path, change):
    save(plan(tmp_path))
    with pytest.raises(StaleOutputError, match=rf"{next(iter(change))}: was.*resume_from_checkpoint=False"):
        saved(plan(tmp_path, **change))
    assert len(saved(plan(tmp_path, num_workers=4))) == 4
    assert saved(plan(tmp_path, **change), resume=False) == saved(plan(tmp_path)) == []


def test_a_schemas_order_is_a_change_and_a_harmless_argument_is_none(tmp_path):
    def variant(fields, mode):
        schema = {"properties": {name: {"type": "string"} for name in fields}}
        made = plan(tmp_path, sampling_params={"structured_outputs": {"json": schema}})
        made.model.settings["vllm_kwargs.performance_mode"] = mode  # an endpoint takes no vllm_kwargs
        return made

    save(variant("ab", "throughput"))
    assert len(saved(variant("ab", "balanced"))) == 4
    with pytest.raises(StaleOutputError, match="order of the schema's fields"):
        saved(variant("ba", "throughput"))
    assert saved(variant("ba", "throughput"), resume=False) == []
    save(variant("ba", "throughput"))
    assert len(saved(variant("ba", "throughput"))) == 4


def test_chained_transforms_share_a_path_and_cleanup_takes_only_its_own_files(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    first, second = plan(tmp_path), plan(tmp_path, output_column="second", model="other")
    save(first)
    save(second)
    Checkpoint(*first).drop()
    assert (len(saved(first)), len(saved(second)), (tmp_path / "notes.txt").exists()) == (0, 4, True)


def test_a_damaged_chunk_counts_as_missing(tmp_path):
    save(plan(tmp_path))
    (chunk,) = tmp_path.rglob("*.chunk")
    chunk.write_bytes(chunk.read_bytes()[:-20])
    assert saved(plan(tmp_path)) == []


@pytest.mark.parametrize(("tokens", "kept"), [(0, 0), (5, 4)])
def test_only_an_error_that_cost_nothing_is_tried_again(tmp_path, tokens, kept):
    save(plan(tmp_path), response_error="failed", response_generated_tokens=tokens)
    assert len(saved(plan(tmp_path))) == kept


def test_keys_follow_the_content_and_not_the_order_or_a_blocks_null_fields():
    assert len(set(keys())) == 4
    assert set(keys(ROWS[::-1])) == set(keys())
    assert keys([{"q": [{"role": "user", "content": "Hi"}]}]) == keys()[2:3]
    by_id = RowKeys(count_equal_rows=False).next
    assert by_id({"id": 1, "q": "a"}) == by_id({"id": 1, "q": "a"}) != by_id({"id": 1, "q": "b"})


def test_a_checkpoint_needs_a_path(tmp_path):
    with pytest.raises(ConfigError, match="needs a path"):
        plan(tmp_path, checkpoint_config={"checkpoint_frequency": 5})


def test_a_column_that_names_only_an_earlier_one_keeps_its_keys_when_the_rows_come_in_another_order(tmp_path):
    columns = {"a": {}, "b": {"model": "other", "input_column": "a"}, "c": {"input_column": "b"}}
    first, second, _ = _make_plans(plan(tmp_path, output_columns=columns).spec, None)

    def keys_of(texts):
        answers = [{"a": f"to {text}", "a_prompt_tokens": 1} for text in texts]
        table = pa.Table.from_pylist(answers, answer_schema(first.steps[0]))
        block = VLLMIntake(second)(table.add_column(0, "q", pa.array(texts)))
        return dict(zip(block["q"].to_pylist(), block[found_by(1)].to_pylist(), strict=True))

    assert keys_of(["x", "y"]) == keys_of(["y", "x"])
