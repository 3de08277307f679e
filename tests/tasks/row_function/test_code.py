"""Which code travels, what counts as a change of it, and what is refused before any work."""

import functools
import runpy

import pytest

from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.planner.fingerprint import answer_settings, differences
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.spec.request import RetrySpec
from airflow_provider_rayllm.tasks import task_of

PLAIN = "async def f(row, llm) -> str:\n    return 'a' + row['q']\n"


def spec_of(function, **settings):
    paths = {"model": "m", "input_path": "i", "output_path": "o"}
    return JobSpec.parse({**paths, "row_function": function, **settings})


def settings_of(function, **settings):
    return answer_settings(spec_of(function, **settings), "weights", {})


def test_the_modules_that_it_imports_travel_and_no_others(module, tmp_path, monkeypatch):
    module("import json, shared\nfrom . import near\nfrom ..far import x\n" + PLAIN, "team/jobs/mine.py")
    module(
        "def later():\n    import lazy.deep\nif __name__ == '__main__':\n    import airflow, cli", "shared.py"
    )
    for name in ("team/__init__", "team/jobs/near", "team/far", "team/other", "lazy/deep", "cli", "dag"):
        module("x = 1", f"{name}.py")
    monkeypatch.syspath_prepend(tmp_path / "code")
    assert list(spec_of("team.jobs.mine:f").row_function.files) == [
        *("lazy/deep.py", "shared.py", "team/__init__.py", "team/far.py"),
        *("team/jobs/mine.py", "team/jobs/near.py"),
    ]


@pytest.mark.parametrize(
    "source",
    [
        "# Mine.\n\nasync def f(\n  row,\n  llm,\n) -> str:  # why\n  return (\"a\"\n + row[u'q'])\n",
        '"""Mine."""\n' + PLAIN.replace("\n", '\n    """Does it."""\n', 1),
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
        PLAIN + "if __name__ == '__main__':\n    run(workers=8)\n",
    ],
)
def test_comments_and_layout_are_no_change(module, source):
    assert settings_of(module(PLAIN)) == settings_of(module(source))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("LIMIT = 1", "LIMIT = 1.0"),
        ("PROMPT = 'a b'", "PROMPT = 'a  b'"),
        ("class A:\n 'One.'", "class A:\n 'Two.'"),
        ("'One.'\nPROMPT = __doc__", "'Two.'\nPROMPT = __doc__"),
    ],
)
def test_a_change_in_a_module_beside_it_is_named(module, before, after):
    function = module("import helper\n" + PLAIN)
    module(before, "helper.py")
    first = settings_of(function)
    module(after, "helper.py")
    (change,) = differences(first, settings_of(function))
    assert change.startswith("row_function (the code of helper.py): was")


def test_a_function_and_its_name_are_the_same_setting(module):
    name = module(PLAIN)
    function = runpy.run_path(name.removesuffix(":f"), run_name="unusual_prefix_1_mine")["f"]
    function.__globals__.update(
        f=function, __file__=name.removesuffix(":f"), __name__="unusual_prefix_1_mine"
    )
    assert settings_of(function) == settings_of(name)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("async def f(row, llm):\n    pass", "mine.py, line 1: f has no return annotation"),
        ("def f(row, llm) -> str:\n    pass", "mine.py, line 1: f is not async"),
        ("from airflow.sdk import DAG\n" + PLAIN, "imports Airflow.*Move the row function"),
        ("from airflow_provider_rayllm import operators\n" + PLAIN, "imports Airflow"),
        ("x = (", "mine.py, line 1"),
    ],
)
def test_what_cannot_run_on_the_cluster_is_refused_unseen(module, source, message):
    with pytest.raises(ConfigError, match=message):
        spec_of(module(source))


def test_what_has_no_file_to_import_it_from_is_refused(module):
    async def inner(row, llm) -> str: ...

    for function in (inner, lambda row, llm: "", functools.partial(inner)):
        with pytest.raises(ConfigError, match="at the top level of a module"):
            spec_of(function)
    with pytest.raises(ConfigError, match="There is no module 'nowhere'"):
        spec_of("nowhere:f")
    script = module(PLAIN + "submit(f)").removesuffix(":f")
    with pytest.raises(ConfigError, match="would run all of it"):
        runpy.run_path(script, {"submit": spec_of}, "__main__")


@pytest.mark.slow
def test_a_dag_file_with_the_function_in_it_fails_its_import(module):
    operator = "from airflow_provider_rayllm.operators import VLLMBatchInferenceOperator as Job\n"
    dag = module(
        operator + PLAIN + "Job(task_id='a', model='m', input_path='i', output_path='o', row_function=f)"
    )
    with pytest.raises(ConfigError, match="to a module beside the DAG file"):
        runpy.run_path(dag.removesuffix(":f"), run_name="unusual_prefix_1_mine")


@pytest.mark.parametrize(
    "settings",
    [{"task": "embed"}, {"template": "Q: {q}"}, {"output_format": "openai"}, {"sampling_params": {"n": 2}}],
)
def test_settings_that_would_have_no_effect_are_refused(module, settings):
    with pytest.raises(ConfigError, match="writes its own prompts"):
        task_of(spec_of(module(PLAIN), **settings))


def test_a_name_from_an_output_cannot_point_at_a_file(module):
    with pytest.raises(ConfigError, match="never taken from an output"):
        RetrySpec(output_path="o").find_the_function({"row_function": module(PLAIN)})


def test_the_runtime_env_changes_answers_and_is_not_stored(module, tmp_path):
    def with_(key, tone="dry", pip=("a==1",)):
        return {"runtime_env": {"pip": pip, "env_vars": {"CRM_KEY": key, "TONE": tone}}}

    function, file = module(PLAIN), tmp_path / "requirements.txt"
    file.write_text("# Pinned.\na==1\n\n")
    first = settings_of(function, **with_("hunter2"))
    assert first == settings_of(function, **with_("rotated", pip=file))
    (change,) = differences(first, settings_of(function, **with_("hunter2", tone="warm")))
    assert "env_vars.TONE" in change
    stored = str([first, spec_of(function, **with_("hunter2")).as_job().stored()])
    assert not any(text in stored for text in ("hunter2", "a==1", "async def"))


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"working_dir": "."}, "as py_modules"),
        ({"image_uri": "ours:1"}, "container that image_uri names"),
        ({"env_var": {"A": "1"}}, "Did you mean 'env_vars'"),
        ({"env_vars": {"A": 1}}, "in quotes"),
        ({"py_modules": "mine"}, "is a list"),
        ({"pip": "phonenumbers"}, "a list of packages, or a file"),
    ],
)
def test_a_wrong_runtime_env_is_refused(module, environment, message):
    with pytest.raises(ConfigError, match=message):
        spec_of(module(PLAIN), runtime_env=environment)
