"""Reasoning and tools on one real vLLM engine.

The model is the small one, with two unused tokens renamed to <think> and </think>, and a chat template that
opens the thinking. It never ends that by itself, so a budget or a grammar makes it.
"""

import json
from pathlib import Path

import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from airflow_provider_rayllm import ChatConfig
from tests.support.engines import example_settings, needs_vllm, shared_engine
from tests.support.replies import WEATHER, batch_line, results_in, thinking_model

pytestmark = [pytest.mark.slow, needs_vllm]

THINKS = {"temperature": 0, "max_tokens": 60, "thinking_token_budget": 4}
NO_THINKING = ChatConfig(chat_template_kwargs={"enable_thinking": False})
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
NAMED = {"type": "function", "function": {"name": "weather"}}


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    with shared_engine(
        tmp_path_factory,
        model=thinking_model(tmp_path_factory.mktemp("thinker")),
        reasoning=True,
        vllm_kwargs={"max_model_len": 512, "max_num_batched_tokens": 256, "max_num_seqs": 8},
    ) as engine:
        yield engine


def test_the_thinking_and_the_answer_are_the_two_parts_of_the_whole_text(llm):
    sampling = {**THINKS, "max_tokens": 10}
    (whole,) = llm.answer(["Name a colour."], sampling_params=sampling)
    (row,) = llm.answer(["Name a colour."], sampling_params=sampling, reasoning=True)
    thinking, answer = whole["response"].split("</think>")
    assert "response_reasoning" not in whole
    assert (row["response_reasoning"], row["response"]) == (thinking.strip(), answer.lstrip("\n"))
    assert row["response_reasoning"]


@pytest.mark.parametrize(
    "settings", [{"reasoning": True}, {"vllm_kwargs": {"reasoning_parser": "deepseek_r1"}}], ids=str
)
def test_a_schema_holds_for_what_follows_the_thinking(llm, settings):
    sampling = {**THINKS, "structured_outputs": {"json": SCHEMA}}
    (row,) = llm.answer(["Is ice cold?"], sampling_params=sampling, typed_output=True, **settings)
    assert row["response_error"] is None
    assert json.loads(row["response"]) == row["response_parsed"]
    assert row["response_reasoning"]


@pytest.mark.parametrize(("choice", "reason"), [("required", "tool_calls"), (NAMED, "stop")], ids=str)
def test_a_forced_call_follows_the_thinking(llm, choice, reason):
    settings = {"tools": [WEATHER], "tool_choice": choice, "reasoning": True}
    (row,) = llm.answer(["Weather in Oslo?"], sampling_params={**THINKS, "max_tokens": 100}, **settings)
    assert (row["response_error"], row["response_finish_reason"], row["response"]) == (None, reason, "")
    assert row["response_reasoning"]
    call = row["response_tool_calls"][0]
    assert (call["name"], json.loads(call["arguments"])) == ("weather", {"city": "Oslo"})


def test_a_call_that_the_model_chooses_is_read_unless_tool_choice_is_none(llm):
    text = 'One moment.<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
    sampling = {"temperature": 0, "structured_outputs": {"choice": [text]}}
    settings = {"tools": [WEATHER], "tool_parser": "hermes", "prompt_config": NO_THINKING}
    rows = [{"q": "Weather?", "own": {"tool_choice": choice}} for choice in ("auto", "none")]
    auto, none = llm.answer(rows, sampling_params=sampling, sampling_column="own", **settings)
    assert (auto["response"], auto["response_error"]) == ("One moment.", None)
    assert [call["arguments"] for call in auto["response_tool_calls"]] == ['{"city": "Oslo"}']
    assert (none["response"], none["response_tool_calls"]) == (text, None)


def test_classify_reads_the_label_after_the_thinking(llm):
    (row,) = llm.answer(["Is ice cold? Answer Yes or No."], task="classify", labels=["Yes", "No"])
    closed = llm.chat_token_ids(
        [{"role": "user", "content": row["q"]}], chat_template_kwargs={"enable_thinking": False}
    )
    assert llm.token_ids == [closed]


def test_the_example(llm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = example_settings("reasoning-and-tools")
    del settings["model"]
    (row,) = llm.output({**settings, "prompt_config": NO_THINKING})
    assert [json.loads(call["arguments"]) for call in row["response_tool_calls"]] == [{"city": "Oslo"}]


def test_a_batch_file_gets_calls_text_and_a_response(llm):
    ask = {"messages": [{"role": "user", "content": "Weather in Oslo?"}], "tools": [WEATHER]}
    lines = [
        batch_line("forced", **ask, tool_choice="required", max_tokens=100),
        batch_line("none", **ask, tool_choice="none", max_tokens=4),
        batch_line(
            "response", "responses", instructions="Be brief.", input="Name a fruit.", max_output_tokens=4
        ),
    ]
    job = {**llm.files(lines), "input_column": "body", "output_format": "openai"}
    summary = llm.run(**job, prompt_config=NO_THINKING, sampling_params={"temperature": 0})
    assert summary.rows_failed == 0, results_in(Path(job["output_path"]))
    forced, none, response = (one["response"]["body"] for one in results_in(Path(job["output_path"])))
    assert ChatCompletion.model_validate(forced).choices[0].message.tool_calls[0].function.name == "weather"
    message = ChatCompletion.model_validate(none).choices[0].message
    assert (bool(message.content), message.tool_calls) == (True, None)
    assert Response.model_validate(response).output_text
