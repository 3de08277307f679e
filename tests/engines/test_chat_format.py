"""An upgrade of vLLM keeps stored answers, unless it writes the model's chats otherwise."""

import pytest

from airflow_provider_rayllm.planner import chat_format


@pytest.fixture
def vllm(job, mocker, monkeypatch, tmp_path):
    """Installs a version, which ends each chat with the given text."""
    monkeypatch.setenv("RAYLLM_CACHE", str(tmp_path / "cache"))
    (job.model.folder / "config.json").write_text('{"architectures": ["DeepseekV4ForCausalLM"]}')
    job.write(2)

    def install(version, ending):
        mocker.patch.object(chat_format, "version", return_value=version)
        renderer = mocker.patch.object(chat_format, "Renderer", side_effect=None if ending else ImportError)
        renderer.return_value.chat.return_value = f"Q{ending}"
        return renderer

    return install


def test_the_same_chats_keep_their_answers_and_vllm_is_loaded_once(job, vllm):
    vllm("1", "</think>")
    job.succeed()
    renderer = vllm("2", "</think>")
    assert [job.succeed().rows_resumed for _ in range(2)] == [2, 2]
    assert renderer.call_count == 1


def test_other_chats_are_refused_and_overwrite_reuses_none(job, vllm):
    vllm("1", "</think>")
    job.succeed()
    vllm("2", "<answer>")
    assert "(as vLLM writes it): was 'Q</think>', is now 'Q<answer>'" in job.fail().error
    assert job.succeed(overwrite=True).rows_generated == 2


@pytest.mark.parametrize(
    ("ending", "arguments", "is_kept"),
    [
        ("</think>", {}, True),
        ("<think>", {}, False),
        ("<think>", {"thinking": True}, True),
        ("Reasoning Effort: high <think>", {"thinking": True}, False),
    ],
)
def test_an_output_with_no_sample_is_kept_unless_its_format_is_known_to_have_changed(
    job, vllm, ending, arguments, is_kept
):
    settings = {"prompt_config": {"chat_template_kwargs": arguments}}
    vllm("1", None)
    assert "Install vLLM on the head node" in job.succeed(**settings).warnings[0]
    vllm("2", ending)
    assert job.run(**settings).state == ("succeeded" if is_kept else "failed")


def test_answers_are_kept_when_no_sample_can_be_made(job, vllm):
    vllm("1", "<think>")
    job.succeed()
    vllm("2", None)
    assert job.succeed().rows_resumed == 2


@pytest.mark.parametrize("has_a_template", [True, False])
def test_embeddings_that_were_made_with_a_generation_prompt_are_kept_only_with_one(
    job, mocker, has_a_template
):
    job.write(2)
    if has_a_template:
        (job.model.folder / "chat_template.jinja").write_text("{{ messages }}")
    settings = {"task": "embed", "prompt_config": {"prefix": "query: "}}
    mocker.patch("airflow_provider_rayllm.planner.model.chat_format", return_value={})
    job.succeed(**settings)
    mocker.stopall()
    assert job.run(**settings).state == ("failed" if has_a_template else "succeeded")
    settings["prompt_config"]["chat_template_kwargs"] = {"add_generation_prompt": True}
    assert job.succeed(**settings).rows_resumed == 2


@pytest.mark.parametrize(
    "settings", [{"prompt_config": {"type": "raw"}}, {"prompt_config": {"chat_template": "{{ messages }}"}}]
)
def test_a_job_that_writes_its_own_prompts_never_asks(job, vllm, settings):
    renderer = vllm("1", "<think>")
    job.succeed(**settings)
    assert not renderer.called
