import datetime
import json
from decimal import Decimal

import pyarrow as pa
import pytest

from airflow_provider_rayllm.io.sinks import SINKS
from airflow_provider_rayllm.io.sinks.contract import MadeBy

CANDIDATE = pa.struct(
    {
        "token": pa.string(),
        "token_id": pa.int32(),
        "logprob": pa.float32(),
        "prob": pa.float32(),
        "rank": pa.int32(),
        "chosen": pa.bool_(),
    }
)
LOGPROBS = pa.list_(pa.list_(CANDIDATE))
CHOICE = pa.struct(
    {"text": pa.string(), "finish_reason": pa.string(), "generated_tokens": pa.int32(), "logprobs": LOGPROBS}
)
POSITIONS = [
    [
        {"token": "no", "token_id": 1, "logprob": -0.25, "prob": 0.78, "rank": 1, "chosen": False},
        {"token": "\xe9", "token_id": 2, "logprob": -9999.0, "prob": 0.0, "rank": 9, "chosen": True},
    ]
]
CHOICES = [
    {"text": "\xe9", "finish_reason": "stop", "generated_tokens": 1, "logprobs": POSITIONS},
    {"text": "", "finish_reason": "length", "generated_tokens": 2, "logprobs": []},
]
COMMON = {
    "r_finish_reason": pa.array(["stop", "error"]),
    "r_prompt_tokens": pa.array([5, 9000], pa.int32()),
    "r_generated_tokens": pa.array([3, None], pa.int32()),
    "r_error": pa.array([None, "too long"]),
}
GENERATED = pa.table(
    {
        "r": ["\xe9", None],
        **COMMON,
        "r_logprobs": pa.array([POSITIONS, None], LOGPROBS),
        "r_prompt_logprobs": pa.array([[[], *POSITIONS], None], LOGPROBS),
        "r_choices": pa.array([CHOICES, None], pa.list_(CHOICE)),
    }
)
EMBEDDED = pa.table({"r": pa.array([[0.1, -2.0], None], pa.list_(pa.float32(), 2)), **COMMON})


def encode(answers, output_format, **inputs):
    table = pa.table(inputs or {"custom_id": ["a", "b"]}).slice(0, len(answers))
    return SINKS[output_format].encode(table, answers, MadeBy("tiny"))


def strict_lines(data):
    return [json.loads(line, parse_constant=pytest.fail) for line in data.decode().splitlines()]


@pytest.mark.parametrize("output_format", SINKS)
@pytest.mark.parametrize("answers", [GENERATED, EMBEDDED], ids=["generated", "embedded"])
@pytest.mark.parametrize("rows", [[0, 1], [1], []], ids=["both", "errors only", "empty"])
def test_answers_are_read_back_as_they_were_written(output_format, answers, rows):
    answers = answers.take(pa.array(rows, pa.int32()))
    data = encode(answers, output_format)
    assert SINKS[output_format].answers(data, answers.schema) == answers
    assert encode(answers, output_format) == data


def test_json_lines_are_strict_for_every_type():
    data = encode(
        pa.table({"r": ["a\u2028b\x85\n"]}),
        "jsonl",
        score=[[float("nan"), float("-inf"), 0.5]],
        price=[Decimal("0.10")],
        at=pa.array([1], pa.timestamp("ns", "UTC")),
        nested=[{"day": datetime.date(2026, 12, 1), "blob": b"\xff"}],
        settings=pa.array([[(1, "a")]], pa.map_(pa.int8(), pa.string())),
        kind=pa.array(["a"]).dictionary_encode(),
        wait=[datetime.timedelta(seconds=1.5)],
    )
    assert strict_lines(data) == [
        {
            "score": [None, None, 0.5],
            "price": "0.10",
            "at": "1970-01-01T00:00:00.000000001Z",
            "nested": {"day": "2026-12-01", "blob": "/w=="},
            "settings": {"1": "a"},
            "kind": "a",
            "wait": 1.5,
            "r": "a\u2028b\x85\n",
        }
    ]


def test_openai_results_have_a_response_or_an_error():
    answered, failed = strict_lines(encode(GENERATED, "openai", id=[7, 8]))
    assert (answered["custom_id"], answered["error"], answered["response"]["status_code"]) == ("7", None, 200)
    assert (failed["custom_id"], failed["response"], failed["error"]["message"]) == ("8", None, "too long")
    assert answered["id"] != failed["id"]


@pytest.mark.slow
def test_the_openai_client_accepts_each_kind_of_body():
    openai_types = pytest.importorskip("openai.types")

    def body(answers, url):
        return strict_lines(encode(answers, "openai", custom_id=["a", "b"], url=[url] * 2))[0]["response"][
            "body"
        ]

    chat = openai_types.chat.ChatCompletion.model_validate(body(GENERATED, "/v1/chat/completions"))
    assert [choice.message.content for choice in chat.choices] == ["\xe9", ""]
    assert (chat.choices[0].logprobs.content[0].bytes, chat.usage.total_tokens) == ([195, 169], 8)
    completion = openai_types.Completion.model_validate(body(GENERATED, "/v1/completions"))
    assert (completion.choices[0].text, completion.choices[0].logprobs.token_logprobs) == ("\xe9", [-9999.0])
    embedded = openai_types.CreateEmbeddingResponse.model_validate(body(EMBEDDED, "/v1/embeddings"))
    assert embedded.data[0].embedding == pytest.approx([0.1, -2.0])
