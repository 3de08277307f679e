import pytest

from tests.support.fake_engine import FakeModel


@pytest.fixture
def encoder(tmp_path):
    return FakeModel(tmp_path / "encoder")


@pytest.fixture
def columns(encoder):
    """The fake model gives the label that a prompt's last line names, and echoes the rest."""
    return {
        "topic": {"task": "classify", "labels": ["bill", "spam"], "template": "Topic? {input}"},
        "summary": {"template": "{input}, a {topic}", "when": [("topic", "!=", "spam")]},
        "vector": {"task": "embed", "model": encoder.path, "input_column": "summary"},
    }


@pytest.fixture
def tickets():
    return [{"id": at, "question": f"{'spam' if at % 3 == 2 else 'bill'} {at}"} for at in range(6)]
