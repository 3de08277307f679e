"""The manual names what exists, and the public surface is what the manual says."""

import importlib
import pkgutil
import re
import runpy
from pathlib import Path
from unittest import mock

import pytest
import yaml

from airflow_provider_rayllm.spec.base import Effect
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.spec.sampling import SamplingParams
from airflow_provider_rayllm.status.summary import Summary

ROOT = Path(__file__).parents[2]
REFERENCE = (ROOT / "docs" / "reference.md").read_text()
SETTINGS = (ROOT / "docs" / "settings.md").read_text()


def first_cells(section):
    text = REFERENCE.split(f"## {section}\n")[1].split("\n## ")[0]
    return {name for cell in re.findall(r"^\| (.*?) \|", text, re.M) for name in re.findall(r"`(\w+)`", cell)}


def test_the_reference_lists_exactly_the_summarys_keys():
    assert first_cells("The summary") == set(Summary.model_fields)


def test_the_page_of_settings_is_what_the_spec_gives():
    page = runpy.run_path(str(ROOT / "scripts" / "settings_page.py"))["page"]()
    assert page == SETTINGS, "Run `make docs`."


def test_the_page_of_settings_marks_those_that_change_answers():
    top_level = SETTINGS.split("## Nested settings")[0]
    effects = dict(re.findall(r"^\| \[?`(\w+)`\S* \|.*? \| (answers|engine|run) \|", top_level, re.M))
    assert effects.keys() == JobSpec.model_fields.keys()
    marked = {name for name, effect in effects.items() if effect == "answers"}
    assert marked == set(JobSpec.fields_with(Effect.CHANGES_ANSWERS))


def test_the_page_of_settings_names_every_sampling_field():
    section = SETTINGS.split("### SamplingParams")[1].split("###")[0]
    assert set(re.findall(r"`(\w+)`", section)) >= set(SamplingParams.model_fields)


def test_the_yaml_on_the_page_of_settings_is_a_job():
    spec = JobSpec.parse(yaml.safe_load(SETTINGS.split("```yaml")[1].split("```")[0]))
    assert spec.prompt_template == "Customer: {input}"


@pytest.mark.parametrize("module", ["airflow_provider_rayllm", ".operators", ".sensors", ".hooks"])
def test_the_public_names_are_those_of_the_reference(module):
    [listed] = re.findall(rf"^\| `{re.escape(module)}` \| (.*) \|$", REFERENCE, re.M)
    exported = importlib.import_module(module, "airflow_provider_rayllm").__all__
    assert set(re.findall(r"`(\w+)`", listed)) == set(exported)


def test_the_architecture_lists_exactly_the_packages():
    cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs" / "architecture.md").read_text(), re.M)
    packages = {module.name for module in pkgutil.iter_modules([str(ROOT / "airflow_provider_rayllm")])}
    assert set(re.findall(r"`(\w+)`", " ".join(cells))) == packages


@pytest.mark.parametrize("page", ["operator", "backfills", "task-lifecycle", "placement", "stores", "tables"])
def test_the_example_that_opens_a_page_is_a_valid_task(page):
    from airflow_provider_rayllm import operators

    example = (ROOT / "docs" / f"{page}.md").read_text().split("```python")[1].split("```")[0]
    with mock.patch.object(operators, "VLLMBatchInferenceOperator") as called:
        exec(example, {"VLLMBatchInferenceOperator": called})
    spec, _ = operators.VLLMBatchInferenceOperator(**called.call_args.kwargs)._resolve()
    assert spec.input_column == "question"


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor and target.exists() else []
            anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
