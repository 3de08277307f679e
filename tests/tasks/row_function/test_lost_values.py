"""What would not reach the cluster, or not fit the output, is refused."""

import runpy
import sys

import pytest

from airflow_provider_rayllm.errors import ConfigError

STEPS = """
    import os
    LIMIT: int = 1
    WORDS = {"a": 1}
    REGION = os.environ.get("REGION", "eu")
    SCHEMAS = [{}]
    for schema in SCHEMAS:
        schema["strict"] = True
    SEEN = {}
    TOOLS = []
    TOOLS.append("track")
    session = None

    def configure(limit):
        global LIMIT
        LIMIT = limit

    def connect():
        global session
        session = SEEN["a"] = "open"

    async def f(row, llm) -> str:
        connect()
        return str(LIMIT)
"""
DAG = """
    import steps
    from airflow_provider_rayllm.spec.row_function import RowFunction
    {}
    RowFunction.of(steps.f)
"""


@pytest.fixture
def parse_a_dag(module, tmp_path, monkeypatch):
    module(STEPS, "steps.py")
    monkeypatch.syspath_prepend(tmp_path / "code")
    yield lambda line: runpy.run_path(module(DAG.format(line), "dag.py").removesuffix(":f"))
    del sys.modules["steps"]


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("steps.LIMIT = 2", "LIMIT of steps.py"),
        ("steps.configure(2)", "LIMIT of steps.py"),
        ("steps.WORDS.update(b=2)", "WORDS of steps.py"),
        ("steps.REGION = 'us'", r"steps.REGION \(dag.py, line 3\)"),
        ("steps.NEW = 1", "steps.NEW"),
    ],
)
def test_a_variable_that_the_dag_sets_is_refused_by_its_name(parse_a_dag, line, name):
    with pytest.raises(ConfigError, match=f"The variable {name}"):
        parse_a_dag(line)


def test_what_the_module_does_to_its_own_variables_is_not(parse_a_dag):
    parse_a_dag("steps.connect()")


def test_a_model_with_extra_fields_is_refused_before_any_row(job, module):
    function = module("""
        from pydantic import BaseModel

        class Item(BaseModel, extra="allow"):
            name: str

        async def f(row, llm) -> list[Item]:
            return [Item(name=(await llm.generate("a")).text, size=1)]
    """)
    job.write(1)
    assert 'Item has extra="allow"' in job.fail(input_column=None, row_function=function).error
    assert not job.model.answered()
