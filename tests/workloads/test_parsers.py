"""vLLM's parsers as we call them, on written answers and with no engine."""

import inspect
import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from airflow_provider_rayllm.engines.protocol import Choice, Options, Request
from airflow_provider_rayllm.engines.vllm.parser_names import reasoning_parser_for
from airflow_provider_rayllm.engines.vllm.parsers import AnswerParser, check_parsers, needs_parsing
from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.spec.sampling import SamplingParams
from tests.support.engines import TEXT_MODEL, needs_vllm
from tests.support.replies import WEATHER, thinking_model

pytestmark = [pytest.mark.slow, needs_vllm]

OSLO = '{"city": "Oslo"}'
HERMES = f'<tool_call>\n{{"name": "weather", "arguments": {OSLO}}}\n</tool_call>'
XML = "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"
NAMED = {"type": "function", "function": {"name": "weather"}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return thinking_model(tmp_path_factory.mktemp("thinker"))


@pytest.fixture(scope="module")
def tokenizer(model):
    from vllm.tokenizers import get_tokenizer

    return get_tokenizer(model)


def config(reasoning=""):
    return SimpleNamespace(
        structured_outputs_config=SimpleNamespace(reasoning_parser=reasoning), model_config=None
    )


def read(tokenizer, text, reasoning="", prompt="Hi", finish="stop", template=None, **options):
    request = Request(SamplingParams(), options=Options(**options), token_ids=tokenizer.encode(prompt))
    request.chat_template = template
    parser = AnswerParser(request, config(reasoning), tokenizer)
    parser.adjust({})
    return parser.split(Choice(text, finish, 1), tokenizer.encode(text))


@pytest.mark.parametrize("choice", ["required", NAMED])
def test_the_grammar_of_a_forced_call_holds_the_arguments_to_their_schema(tokenizer, choice):
    options, sampling = Options(tools=[WEATHER], tool_choice=choice, tool_parser="hermes"), {}
    AnswerParser(Request(SamplingParams(), options=options), config(), tokenizer).adjust(sampling)
    assert "Oslo" in repr(sampling["structured_outputs"])


def calls(choice):
    return [(call.name, json.loads(call.arguments)) for call in choice.tool_calls]


@pytest.mark.parametrize("parser", ["qwen3", "deepseek_r1"])
@pytest.mark.parametrize(
    ("prompt", "text", "finish", "parts"),
    [
        ("Hi", "<think>\nHm.\n</think>\n\nBlue", "stop", ("Hm.", "Blue")),
        ("Hi<think>\n", "Hm.</think>Blue", "stop", ("Hm.", "Blue")),
        ("Hi", "<think>\n\n</think>\n\nBlue", "stop", (None, "Blue")),
        ("Hi", "Blue", "stop", (None, "Blue")),
        ("Hi<think></think>", "Blue", "length", (None, "Blue")),
        ("Hi<think>\n", "Hm, so", "length", ("Hm, so", "")),
    ],
)
def test_thinking_is_told_from_the_answer(tokenizer, parser, prompt, text, finish, parts):
    choice = read(tokenizer, text, parser, prompt, finish)
    assert (choice.reasoning, choice.text, choice.problem) == (*parts, None)


@pytest.mark.parametrize(("template", "call"), [("<tool_call>", HERMES), ("<tool_call><function=", XML)])
def test_the_chat_template_tells_the_format_of_a_call(tokenizer, template, call):
    choice = read(
        tokenizer, f"<think>Hm.</think>\n\n{call}\n{call}", "qwen3", template=template, tools=[WEATHER]
    )
    assert calls(choice) == [("weather", {"city": "Oslo"})] * 2
    assert (choice.reasoning, choice.text, choice.finish_reason) == ("Hm.", "", "tool_calls")
    assert len({call.id for call in choice.tool_calls}) == 2


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (XML, {"tool_parser": "qwen3_coder", "tool_choice": "none"}),
        (HERMES, {}),
        ('<tool_call>{"name": "weather", "argu', {"tool_parser": "hermes"}),
        ("<tool_call>\n<funct", {"tool_parser": "qwen3_coder"}),
    ],
)
@pytest.mark.parametrize("thinking", ["", "<think>Hm.</think>"])
def test_a_call_that_is_not_read_stays_in_the_text(tokenizer, text, options, thinking):
    choice = read(tokenizer, thinking + text, "qwen3", tools=[WEATHER], **options)
    assert (choice.text, choice.tool_calls) == (text, [])


def test_thinking_stays_in_the_text_beside_a_call_if_nothing_asks_for_it(tokenizer):
    choice = read(tokenizer, f"<think>Hm.</think>{XML}", tools=[WEATHER], tool_parser="qwen3_coder")
    assert calls(choice) == [("weather", {"city": "Oslo"})]
    assert "Hm." in choice.text


@pytest.mark.parametrize(
    ("text", "finish", "options", "problem"),
    [
        ('[{"name": "weather", "par', "length", {"tool_choice": "required"}, "cut off"),
        ('{"city": "Os', "length", {"tool_choice": NAMED}, "cut off"),
        ("No.", "stop", {"tool_choice": "required"}, "holds none"),
        (HERMES.replace("weather", "clock"), "stop", {"tool_parser": "hermes"}, "called 'clock'"),
        (HERMES.replace(OSLO, '"Oslo"'), "stop", {"tool_parser": "hermes"}, "no JSON object"),
        ("<think>Hm.</think>", "stop", {"tool_parser": "hermes"}, "gave no answer"),
    ],
)
def test_an_answer_that_is_not_what_was_asked_is_flagged(tokenizer, text, finish, options, problem):
    choice = read(tokenizer, text, "qwen3", finish=finish, tools=[WEATHER], **options)
    assert problem in choice.problem
    assert choice.text or choice.tool_calls or choice.reasoning


def test_a_job_that_uses_no_parser_gets_none():
    assert not needs_parsing(Request(SamplingParams(structured_outputs={"regex": "a"})), config())
    assert not needs_parsing(Request(SamplingParams()), config("qwen3"))


@pytest.mark.parametrize(
    ("options", "reason"), [({}, "Set tool_parser"), ({"tool_parser": "herms"}, "Did you mean 'hermes'")]
)
def test_tools_that_could_not_be_read_are_refused_at_the_start(tokenizer, options, reason):
    with pytest.raises(ConfigError, match=reason):
        check_parsers(
            Request(SamplingParams(), options=Options(tools=[WEATHER], **options)), config(), tokenizer
        )


@pytest.mark.parametrize(
    ("wanted", "arguments", "reason"),
    [
        (True, {}, "not known how this model marks its thinking"),
        ("qwenn3", {}, "Did you mean 'qwen3'"),
        ("deepseek_r1", {}, "does not fit this model"),
        ("qwen3", {"reasoning_parser": "granite"}, "Keep one"),
    ],
)
def test_reasoning_that_could_not_be_read_is_refused_at_the_start(wanted, arguments, reason):
    with pytest.raises(ConfigError, match=reason):
        reasoning_parser_for(wanted, {"model": TEXT_MODEL, **arguments})


@pytest.fixture(scope="module")
def harmony():
    """gpt-oss's tokens, behind as much of a tokenizer as the parsers use."""
    if not Path(os.environ.get("TIKTOKEN_ENCODINGS_BASE", "/"), "o200k_base.tiktoken").exists():
        pytest.skip("needs o200k_base.tiktoken in the folder TIKTOKEN_ENCODINGS_BASE")
    from vllm.entrypoints.openai.parser.harmony_utils import get_encoding

    def encode(text):
        return get_encoding().encode(text, allowed_special="all")

    return SimpleNamespace(
        encode=encode,
        decode=lambda ids, **_: get_encoding().decode(ids),
        get_vocab=lambda: {"<|end|>": encode("<|end|>")[0]},
    )


@pytest.mark.parametrize(
    ("last", "options", "text", "called"),
    [
        ("final<|message|>Blue<|return|>", {}, "Blue", 0),
        (
            f"commentary to=functions.weather <|constrain|>json<|message|>{OSLO}<|call|>",
            {"tools": [WEATHER]},
            "",
            1,
        ),
        (f"final<|message|>{OSLO}<|return|>", {"tools": [WEATHER], "tool_choice": NAMED}, "", 1),
    ],
)
def test_the_channels_of_gpt_oss(harmony, last, options, text, called):
    whole = f"<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>{last}"
    choice = read(harmony, whole, "openai_gptoss", **options)
    assert (choice.reasoning, choice.text, choice.problem) == ("Hm.", text, None)
    assert calls(choice) == [("weather", {"city": "Oslo"})] * called


def test_the_engine_can_be_told_where_the_thinking_ends():
    from vllm.v1.engine.async_llm import AsyncLLM

    taken = inspect.signature(AsyncLLM.generate).parameters
    assert {"reasoning_ended", "reasoning_parser_kwargs"} <= taken.keys()
