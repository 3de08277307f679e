"""Labels and schemas, which each hosted service takes in its own way."""

import json

import pytest
from pydantic import BaseModel, Field

from tests.support.hosted_service import CLASSIFY, error, says


@pytest.mark.parametrize("takes_a_temperature", [True, False])
def test_classify_asks_for_a_label_by_a_strict_schema(service, takes_a_temperature):
    def quirk(body, prompt):
        if "temperature" in body and not takes_a_temperature:
            return error(400, "Unsupported value: 'temperature' does not support 0 with this model.")
        return prompt == "odd" and says('{"label": "other"}')

    service.quirk = quirk
    rows = service.rows(["On shipping", "On billing", "odd"], **CLASSIFY)
    assert [
        (row["response"], row["response_probabilities"], bool(row["response_error"])) for row in rows
    ] == [
        ("shipping", None, False),
        ("billing", None, False),
        (None, None, True),
    ]
    assert service.requests[-1].body.get("temperature") == (0 if takes_a_temperature else None)


def test_classify_is_refused_by_a_server_that_ignores_schemas(job, service):
    service.quirk = lambda body, prompt: says("Hello! How can I help?")
    job.write(1)
    assert "ignores JSON schemas" in job.fail(**service.settings(**CLASSIFY)).error
    assert "question" not in str(service.requests)


def test_a_choice_needs_no_extension_of_vllms(service):
    sampling = {"structured_outputs": {"choice": CLASSIFY["labels"]}}
    (row,) = service.rows(["On shipping"], sampling_params=sampling)
    assert (row["response"], row["response_error"]) == ("shipping", None)


class Place(BaseModel):
    zip: str = "none"


def test_a_refusal_that_speaks_of_rules_leaves_the_schema_strict(service):
    service.quirk = lambda body, prompt: prompt == "odd" and says(None, refusal="That is restricted.")
    rows = service.rows(["odd", *(f"On billing {number}" for number in range(9))], **CLASSIFY)
    assert [row["response"] for row in rows] == [None] + ["billing"] * 9
    assert sum("odd" in str(request.body) for request in service.requests) == 1


class Ticket(BaseModel):
    city: str
    tags: list[str] = []
    note: str | None = None
    place: Place = Field(description="Where")


def test_a_schema_is_made_strict_and_its_answers_fit_the_one_that_was_written(service):
    (row,) = service.rows("a", sampling_params={"structured_outputs": {"json": Ticket}})
    assert (json.loads(row["response"]), row["response_error"]) == (
        {"city": "Oslo", "note": None, "place": {}},
        None,
    )


@pytest.mark.parametrize(
    ("field", "owner"),
    [
        ({"type": "object"}, "openai"),
        ({"type": "array", "uniqueItems": True}, "openai"),
        ({"type": "string"}, "vllm"),
    ],
)
def test_a_schema_goes_as_it_is_written_where_strict_is_refused_or_needless(service, field, owner):
    schema = {"type": "object", "properties": {"balance": field}}
    service.models = 200, {"data": [{"id": "served", "owned_by": owner}]}
    service.rows("a", sampling_params={"structured_outputs": {"json": schema}})
    assert service.requests[-1].body["response_format"]["json_schema"] == {"name": "answer", "schema": schema}
    assert ("strict" in str(service.summary.warnings)) == (owner != "vllm")
