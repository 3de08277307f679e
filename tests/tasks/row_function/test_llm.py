"""`LLM` as a user's unit test meets it."""

import asyncio
import runpy
from pathlib import Path

import pytest
from pydantic import BaseModel

from airflow_provider_rayllm import LLM
from airflow_provider_rayllm.errors import RowError
from tests.support.engines import write_recipes

REPOSITORY = Path(__file__).parents[3]


class Label(BaseModel):
    name: str


def test_a_script_gives_its_replies_in_turn_and_keeps_the_calls():
    llm = LLM.scripted([{"tool_calls": [{"name": "track", "arguments": {"a": 1}}]}, RowError("Too long.")])
    messages = [{"role": "user", "content": "Hi"}]
    answer = asyncio.run(llm.generate(messages, structured_outputs={"json": Label}))
    messages.append(answer.message)
    assert (answer.finish_reason, answer.tool_calls[0].arguments) == ("tool_calls", '{"a": 1}')
    assert llm.calls == [(messages[:1], {"structured_outputs": {"json": Label.model_json_schema()}})]
    with pytest.raises(RowError):
        asyncio.run(llm.generate("Again"))
    with pytest.raises(AssertionError, match="no reply for call 3"):
        asyncio.run(llm.generate("And again"))
    assert asyncio.run(LLM.scripted(str.upper).generate("hi")).text == "HI"


@pytest.mark.parametrize(
    ("prompt", "overrides", "message"),
    [
        ("Hi", {"max_token": 1}, "Did you mean 'max_tokens'"),
        ("Hi", {"n": 2}, "no 'n'"),
        (None, {}, "NoneType"),
    ],
)
def test_a_wrong_call_fails_in_the_unit_test_too(prompt, overrides, message):
    with pytest.raises(TypeError, match=message):
        asyncio.run(LLM.scripted(["Hello"]).generate(prompt, **overrides))


def test_a_text_is_cut_at_the_largest_border_that_there_is():
    llm = LLM.scripted([])
    assert llm.split("One two. Three.\n\nFour. Five six", 8) == ["One two. Three.\n\n", "Four. Five six"]
    assert llm.split("One two three. Four five six", 7) == ["One two three. ", "Four five six"]
    assert (llm.split("", 5), llm.split("Short", 5)) == ([], ["Short"])


def test_the_manuals_unit_test_passes(tmp_path, monkeypatch):
    write_recipes(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (test,) = (
        one
        for name, one in runpy.run_path(str(tmp_path / "test_totals.py")).items()
        if name.startswith("test_")
    )
    test()


def test_the_example_dags_function_drafts_until_a_reply_passes():
    function = runpy.run_path(str(REPOSITORY / "dags" / "urgent_replies.py"))["draft_and_check"]
    llm = LLM.scripted(["You get a refund.", "Hello.", "no", "Restart it.", "yes"])
    reply = asyncio.run(function({"question": "It is down!"}, llm))
    assert (reply.text, reply.drafts, reply.problem) == ("Restart it.", 3, None)
    assert "'refund'" in llm.calls[1][0][-1]["content"]
