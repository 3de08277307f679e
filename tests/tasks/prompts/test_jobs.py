"""What whole jobs send, say and reuse, on the fake engine."""

import logging
from pathlib import Path

import pytest

from airflow_provider_rayllm.client.cli.summary_output import format_summary
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.status.report.page import render_report
from tests.support.jobs import read_output
from tests.support.replies import WEATHER

CASES = Path(__file__).with_name("cases")
HI = {"role": "user", "content": "Hi"}
ALPACA = {"input_column": "instruction", "template": "{instruction} {input}"}


@pytest.mark.parametrize(
    ("name", "settings", "prompt", "warning"),
    [
        ("alpaca", ALPACA, "Translate to French. Good morning", None),
        ("alpaca", {**ALPACA, "template": "Do: {input}"}, "Do: Translate to French.", "To use both"),
        ("nested", {"template": "{order.product}: {input}"}, "lamp: Where is it?", None),
        ("nested", {"template": "{t} {input}", "template_vars": {"t": "Dry"}}, "Dry Where is it?", None),
        ("nested", {"template": "{{ ds }} {input}"}, "{{ ds }} Where is it?", "set template_vars="),
        ("sharegpt", {}, "Name a colour.", None),
        ("conversation_as_text", {}, '[{"role": "system"', "input_is_json=True"),
    ],
)
def test_the_prompt_and_its_warning(job, name, settings, prompt, warning):
    summary = job.succeed(**{"input_path": CASES / f"{name}.jsonl", "input_column": "q", **settings})
    assert job.model.answered()[0].startswith(prompt)
    assert [warning in text for text in summary.warnings] == ([True] if warning else [])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"template": "{order.prodcut}"}, "Did you mean 'product'?"),
        ({"template": "{ordr.product}"}, "Did you mean 'order'?"),
        ({"template_vars": {"id": 1}}, "and the input a column 'id'"),
    ],
)
def test_a_template_that_does_not_fit_the_input_is_refused_before_any_work(job, settings, cause):
    assert cause in job.fail(input_path=CASES / "nested.jsonl", input_column="q", **settings).error
    assert (job.model.starts(), job.output.exists()) == (0, False)


def test_the_first_prompts_ends_are_logged_once(job, caplog):
    caplog.set_level(logging.INFO, "airflow_provider_rayllm")
    job.write([{"question": f"start {'x' * 5000}\n{number} end"} for number in range(40)])
    job.succeed(prompt_config={"system_prompt": "Be brief."}, num_workers=2, rows_per_shard=20)
    (line,) = [text for text in caplog.messages if text.startswith("The first prompt: ")]
    assert line.startswith("The first prompt: 'system: Be brief.\\n\\nuser: start x")
    assert (line.endswith(" end'"), "\n" in line, len(line) < 700) == (True, False, True)


def test_warnings_reach_the_command_and_the_report(job):
    job.write([{"custom_id": "<b>", "question": text} for text in "ab"])
    summary = job.succeed(rows_per_shard=1)
    assert "warning: The same custom_id is repeated in the input: '<b>' (2 lines)" in format_summary(summary)
    assert "&lt;b&gt;&#39; (2 lines)" in render_report(Storage(), str(job.output))


def reusing(job, **settings):
    return job.succeed(output_path=job.folder / "new", reuse_from=job.output, **settings)


@pytest.mark.parametrize(
    ("row", "changed", "settings"),
    [
        ({"instruction": "Do", "input": "a"}, {"input": "b"}, ALPACA),
        ({"question": "Hi", "o": {"p": "a"}}, {"o": {"p": "b"}}, {"template": "{o.p} {input}"}),
        ({"question": {"messages": [HI]}}, {"question": {"messages": [HI], "tools": [WEATHER]}}, {}),
        ({"question": {"messages": [HI]}}, {"question": {"messages": [HI], "verbosity": "low"}}, {}),
    ],
)
def test_an_answer_counts_only_for_an_equal_request(job, row, changed, settings):
    job.write([row])
    job.succeed(**settings)
    job.write([row | changed, row | {"url": "unused"}])
    summary = reusing(job, **settings)
    assert (summary.rows_reused, summary.rows_generated) == (1, 1)
    assert read_output(job.folder / "new")[1]["response"] == job.rows()[0]["response"]


@pytest.mark.parametrize("other", [{"template_vars": {"t": "b"}}, {"tools": [WEATHER]}, {"reasoning": True}])
def test_answers_to_other_settings_do_not_count(job, other):
    settings = {"template": "{t} {input}", "template_vars": {"t": "a"}}
    job.write(1)
    job.succeed(**settings)
    summary = job.fail(output_path=job.folder / "new", reuse_from=job.output, **settings | other)
    assert f"{next(iter(other))}: was" in summary.error
