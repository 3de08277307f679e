"""What the settings only name counts by its content."""

import pytest

from airflow_provider_rayllm.planner import model


class Helper:
    """Imported through a package, from a folder that is not the function's."""

    named = "the content of team/tone.py, which the row function imports"

    def __init__(self, job, monkeypatch, folder="plugins"):
        self.folder = job.folder / folder
        (self.folder / "team").mkdir(parents=True)
        (self.folder / "team/__init__.py").write_text("from .tone import TONE")
        (job.folder / "dags").mkdir()
        (job.folder / "dags/mine.py").write_text(
            "import json, pydantic, team\nasync def f(row, llm) -> str:\n"
            "    return (await llm.generate(team.TONE + row['question'])).text"
        )
        monkeypatch.syspath_prepend(self.folder)
        self.settings = {"row_function": f"{job.folder}/dags/mine.py:f"}

    def write(self, tone, harmless=""):
        (self.folder / "team/tone.py").write_text(f"TONE = {tone!r}  # {harmless}")


class Tokenizer:
    named = "the content of vllm_kwargs.tokenizer"

    def __init__(self, job, monkeypatch):
        self.folder = job.folder / "tokenizer"
        self.folder.mkdir()
        self.settings = {"vllm_kwargs": {"tokenizer": str(self.folder)}}

    def write(self, tone, harmless=""):
        (self.folder / "chat_template.jinja").write_text(tone + "{{ messages }}")
        (self.folder / "adapter_model.safetensors").write_text(harmless)


@pytest.fixture(params=[Helper, Tokenizer])
def file(request, job, monkeypatch):
    job.write(2)
    file = request.param(job, monkeypatch)
    file.write("Dry. ")
    return file


@pytest.mark.slow
def test_other_content_is_another_setting(job, file):
    job.succeed(**file.settings)
    file.write("Dry. ", harmless="new")
    assert job.succeed(**file.settings).rows_generated == 0
    file.write("Very warm. ")
    job.write(1, "b.jsonl", first=2)
    assert f"{file.named}: was" in job.fail(**file.settings).error
    assert file.named in job.fail(**file.settings, output_path=job.folder / "b", reuse_from=job.output).error
    assert job.succeed(**file.settings, overwrite=True).rows_generated == 3


@pytest.mark.slow
def test_an_output_without_the_marks_is_resumed_and_reused(job, file, monkeypatch):
    with monkeypatch.context() as as_released:
        as_released.setattr(model, "helper_marks", lambda *_: {})
        as_released.setattr(model, "engine_marks", lambda *_: {})
        job.succeed(**file.settings)
    job.write(1, "b.jsonl", first=2)
    assert job.succeed(**file.settings).rows_generated == 1
    assert job.succeed(**file.settings, output_path=job.folder / "b", reuse_from=job.output).rows_reused == 3


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["site-packages", "target"])
def test_an_installed_package_is_no_setting(job, monkeypatch, folder):
    job.write(2)
    package = Helper(job, monkeypatch, folder)
    if folder == "target":
        (package.folder / "team-1.dist-info").mkdir()
        (package.folder / "team-1.dist-info/RECORD").write_text("team/__init__.py,,\nteam/tone.py,,\n")
    package.write("Dry. ")
    job.succeed(**package.settings)
    package.write("Very warm. ")
    assert job.succeed(**package.settings).rows_generated == 0
