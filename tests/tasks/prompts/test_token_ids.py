"""Our token ids against those of ``LLM.chat``'s own preprocessing. No engine starts, and no weights load."""

import asyncio
import base64
import copy
import io
import json
import shutil
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from airflow_provider_rayllm.engines.models.hub import cached_snapshot
from airflow_provider_rayllm.engines.protocol import EngineSetup
from airflow_provider_rayllm.engines.vllm.arguments import engine_arguments
from airflow_provider_rayllm.engines.vllm.install import version
from airflow_provider_rayllm.errors import ConfigError, RowError
from airflow_provider_rayllm.planner import chat_format
from airflow_provider_rayllm.planner.fingerprint import CHAT_FORMAT
from airflow_provider_rayllm.planner.model import resolve_model
from airflow_provider_rayllm.runtime.inference.tokenizer_pool import open_pool
from airflow_provider_rayllm.spec.access import Access
from airflow_provider_rayllm.spec.inference import InferenceSpec
from airflow_provider_rayllm.tasks.prompt import PromptBuilder
from airflow_provider_rayllm.tasks.renderer import Renderer
from airflow_provider_rayllm.tasks.tokenize import PromptTokenizer
from tests.support.engines import TEXT_MODEL, VISION_MODEL, needs_vllm

pytestmark = [pytest.mark.slow, needs_vllm]

QUESTION = {"role": "user", "content": "Weather in Oslo?"}
TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The weather.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
    },
}
CALL = {
    "id": "abcdefghi",
    "type": "function",
    "function": {"name": "weather", "arguments": '{"city":"Oslo"}'},
}
HISTORY = [
    QUESTION,
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "abcdefghi", "content": "Rain."},
]
# Like Qwen3's, it knows no developer role, writes a call's arguments itself, and has a switch for thinking.
TEMPLATE = """{{ bos_token }}{% if tools %}<tools>{{ tools | tojson }}</tools>{% endif %}
{%- for message in messages if message.role in ["system", "user", "assistant", "tool"] -%}
<|im_start|>{{ message.role }} {{ message.content }}
{%- for call in message.tool_calls %}<call>{{ call.function.arguments | tojson }}</call>{% endfor %}<|im_end|>
{%- endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{%- if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""


class Model:
    def __init__(self, path):
        self.path = str(path)
        self.setup = EngineSetup(InferenceSpec(model=self.path, input_column="q"), Access())
        self.renderer = Renderer(self.setup, self.path, has_own_template=False)
        self._theirs = None

    def tokenizer(self, **settings):
        spec = InferenceSpec.parse({"model": self.path, "input_column": "q", **settings})
        return spec, PromptTokenizer(self.renderer, spec, self.path)

    def ours(self, value, images=(), length=None, **settings):
        spec, tokenizer = self.tokenizer(**settings)
        request = PromptBuilder(spec).build({"q": value}, "")
        request.images, before = list(images), copy.deepcopy(request.messages)
        (ids,) = tokenizer.encode([request], length)
        assert request.messages == before
        return ids

    @property
    def vllms(self):
        """A renderer as an engine makes it, from a whole config."""
        from vllm import EngineArgs
        from vllm.renderers import renderer_from_config

        if self._theirs is None:
            with mock.patch.dict("os.environ"):  # the config sets the process up for an engine
                config = EngineArgs(self.path, dtype="float32", max_model_len=2048).create_engine_config()
            self._theirs = renderer_from_config(config)
        return self._theirs

    def chat(self, messages, **options):
        from vllm import LLM

        llm = SimpleNamespace(renderer=self.vllms, model_config=self.vllms.model_config, chat_template=None)
        (prompt,) = LLM._preprocess_chat(llm, [copy.deepcopy(messages)], **options)
        return list(prompt["prompt_token_ids"])

    def text(self, ids):
        return self.renderer.tokenizer.decode(ids, skip_special_tokens=False)


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def small_model(folder, template):
    """SmolLM2's files, with a tokenizer that adds BOS as Llama's does."""
    from tokenizers import Tokenizer, processors

    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(cached_snapshot(TEXT_MODEL, None) / name, folder / name)
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.post_processor = processors.TemplateProcessing("<|endoftext|> $A", None, [("<|endoftext|>", 0)])
    backend.add_tokens(["<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>"])  # DeepSeek's
    backend.save(str(folder / "tokenizer.json"))
    edit(
        folder / "tokenizer_config.json",
        chat_template=template,
        bos_token="<|endoftext|>",
        tokenizer_class="PreTrainedTokenizerFast",
    )
    return folder


@pytest.fixture(scope="module")
def jinja(tmp_path_factory):
    return Model(small_model(tmp_path_factory.mktemp("jinja"), TEMPLATE))


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    """vLLM knows it by its architecture. It ships no template."""
    folder = small_model(tmp_path_factory.mktemp("deepseek"), None)
    config = {"architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32", "vocab_size": 49152}
    (folder / "config.json").write_text(json.dumps({**config, "index_topk": 16}))
    return Model(folder)


def test_an_embedded_chat_has_no_generation_prompt(jinja):
    expected = jinja.chat([QUESTION], add_generation_prompt=False)
    assert jinja.ours([QUESTION], task="embed") == expected
    assert jinja.ours(QUESTION["content"], task="embed", prompt_config={"type": "chat"}) == expected


def test_the_sample_of_a_format_is_the_chat_that_vllm_writes(deepseek, monkeypatch, tmp_path):
    monkeypatch.setenv("RAYLLM_CACHE", str(tmp_path))
    settings = resolve_model(InferenceSpec(model=deepseek.path, input_column="q"), Access()).settings
    messages = [{"role": role, "content": text} for role, text in chat_format._CHAT]
    assert deepseek.ours(messages) == deepseek.renderer.tokenizer.encode(
        settings[CHAT_FORMAT], add_special_tokens=False
    )


def test_a_renderer_that_gives_only_ids_is_taken_at_its_word(deepseek, mocker):
    mocker.patch.object(
        deepseek.renderer._renderer, "render_messages", return_value=([], {"prompt_token_ids": [7, 8]})
    )
    assert deepseek.ours("Hi") == [7, 8]


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    """Mistral's own layout, with the real tokenizer that mistral-common ships."""
    import mistral_common

    folder = tmp_path_factory.mktemp("mistral")
    shutil.copyfile(Path(mistral_common.__file__).parent / "data/tekken_240911.json", folder / "tekken.json")
    sizes = {"dim": 64, "n_layers": 1, "head_dim": 32, "hidden_dim": 64, "n_heads": 2, "n_kv_heads": 2}
    eyes = {"hidden_size": 64, "num_channels": 3, "image_size": 1024, "patch_size": 16, "rope_theta": 1e4}
    eyes |= {"intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "image_token_id": 10}
    params = {**sizes, "norm_eps": 1e-5, "vocab_size": 131072, "rope_theta": 1e6}
    # vLLM 0.26 cannot import Pixtral with the transformers that we pin.
    params |= {} if version().startswith("0.26.") else {"vision_encoder": eyes}
    (folder / "params.json").write_text(json.dumps({**params, "max_position_embeddings": 4096}))
    (folder / "consolidated.safetensors").write_bytes((2).to_bytes(8, "little") + b"{}")
    return Model(folder)


@pytest.fixture(scope="module")
def vision():
    return Model(VISION_MODEL)


@pytest.fixture(params=["jinja", "deepseek", "mistral"])
def model(request):
    return request.getfixturevalue(request.param)


def test_plain_text_becomes_a_chat(model):
    ids = model.ours("Weather in Oslo?")
    assert ids == model.chat([QUESTION])
    assert not model.text(ids).endswith("Oslo?")


@pytest.mark.parametrize("model", ["jinja", "vision"], indirect=True)
def test_plain_messages_get_the_same_ids_when_they_skip_vllms_conversion(model):
    for text in ("Hi", " spaces \n", "<|im_end|>{{ 1 }}", ""):
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}]
        expected = model.chat(messages, tokenization_kwargs={"add_special_tokens": False})
        assert model.ours(messages) == expected


def test_tools_and_calls_in_the_history(model):
    ids = model.ours({"messages": HISTORY, "tools": [TOOL]})
    assert ids == model.chat(HISTORY, tools=[TOOL])
    assert ("The weather." in model.text(ids), '\\"city' in model.text(ids)) == (True, False)
    assert model.ours(HISTORY, tools=[TOOL]) == ids


@pytest.mark.parametrize("model", ["jinja", "mistral"], indirect=True)
def test_a_final_message_is_continued(model):
    messages = [QUESTION, {"role": "assistant", "content": "It is"}]
    ids = model.ours(messages, prompt_config={"chat_template_kwargs": {"continue_final_message": True}})
    assert ids == model.chat(messages, continue_final_message=True, add_generation_prompt=False)
    assert model.text(ids).endswith("It is")


@pytest.mark.parametrize(("model", "thinks"), [("jinja", False), ("deepseek", True)], indirect=["model"])
def test_template_arguments(model, thinks):
    arguments = {"enable_thinking": thinks}
    ids = model.ours([QUESTION], prompt_config={"chat_template_kwargs": arguments})
    assert ids == model.chat([QUESTION], chat_template_kwargs=arguments) != model.chat([QUESTION])
    assert model.ours({"messages": [QUESTION], "reasoning_effort": "high" if thinks else "none"}) == ids


def test_a_developer_message_reaches_a_template_that_lacks_the_role(jinja):
    messages = json.loads((Path(__file__).parent / "cases/developer_role.jsonl").read_text())["q"]
    assert jinja.ours(messages) == jinja.chat(messages)
    assert "system Answer in French." in jinja.text(jinja.ours(messages))


def test_raw_text_has_one_bos(jinja):
    raw = {"prompt_config": {"type": "raw"}}
    (generated,) = jinja.vllms.render_cmpl([{"prompt": "Hello"}])
    assert (
        jinja.ours("Hello", **raw) == jinja.ours("<|endoftext|>Hello", **raw) == generated["prompt_token_ids"]
    )
    by_hand = jinja.text(jinja.chat([QUESTION]))
    assert jinja.ours(by_hand, **raw) == jinja.chat([QUESTION])


@pytest.mark.parametrize("model", ["vision", "mistral"], indirect=True)
def test_images(model):
    from PIL import Image

    image = Image.new("RGB", (90, 40), "red")
    image.save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    parts = [{"type": "text", "text": "What?"}, {"type": "image_url", "image_url": {"url": url}}]
    messages = [{"role": "user", "content": parts}]
    prompt = {"prompt_token_ids": model.ours(messages, [image]), "multi_modal_data": {"image": [image]}}
    # As the engine does. vLLM 0.26's LLM.chat adds special tokens here, which its server and 0.32 do not.
    processed = model.vllms.process_for_engine(prompt, time.time())
    expected = model.chat(messages, tokenization_kwargs={"add_special_tokens": False})
    assert list(processed["prompt_token_ids"]) == expected


def test_an_image_for_a_text_model_is_refused(jinja):
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": "a.png"}]}]
    assert "Use a vision model" in str(jinja.ours(messages))
    with pytest.raises(ConfigError, match="no place for images"):
        jinja.tokenizer(prompt_config={"type": "multimodal"})


def test_a_long_prompt_is_cut_inside_its_template(model):
    ids = model.ours(
        "word " * 300 + "end", length=100, truncate_prompts="left", sampling_params={"max_tokens": 9}
    )
    whole = model.text(model.ours("word end"))
    assert len(ids) == 91
    assert model.text(ids).replace(" ", "").replace("word", "") == whole.replace(" ", "").replace("word", "")


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_long_text_is_cut_and_the_words_of_its_template_stay(model, side):
    settings = {"template": "Review: {input}\nPositive or Negative?", "sampling_params": {"max_tokens": 9}}
    ids = model.ours("Alpha " + "word. " * 300 + "Omega", length=100, truncate_prompts=side, **settings)
    text = model.text(ids)
    assert ids.is_cut
    assert 88 <= len(ids) <= 91
    assert ("Alpha" in text, "Omega" in text) == (side == "right", side == "left")
    assert ids == model.ours(
        text.partition("Review: ")[2].partition("\nPositive or Negative?")[0], **settings
    )


def test_classify_turns_the_thinking_off_in_every_format(model):
    ids = model.ours([QUESTION], task="classify", labels=["Yes", "No"])
    assert ids == model.chat([QUESTION], chat_template_kwargs={"enable_thinking": False})
    assert [model.text(list(label)) for label in ids.labels] == ["Yes", "No"]


def test_a_row_cannot_bring_a_template(jinja):
    body = {"messages": [QUESTION], "chat_template_kwargs": {"chat_template": "{{ 1 }}", "tokenize": True}}
    assert jinja.ours(body) == jinja.chat([QUESTION])


def test_a_chat_template_is_honoured_or_refused(jinja, deepseek, mistral):
    own = {"prompt_config": {"chat_template": "Q: {{ messages[-1].content }}"}}
    spec = InferenceSpec.parse({"model": deepseek.path, "input_column": "q", **own})
    pool = open_pool(deepseek.setup, spec)
    (ids,) = asyncio.run(pool.encode([PromptBuilder(spec).build({"q": "Why?"}, "")], None))
    pool.close()
    assert deepseek.text(ids) == "Q: Why?"
    for model, settings in ((mistral, own), (jinja, {"prompt_config": {"chat_template": "chatml"}})):
        with pytest.raises(ConfigError, match="chat_template has no effect"):
            model.tokenizer(**settings)


def test_a_model_without_any_template_gets_text_and_refuses_conversations(tmp_path):
    base = Model(small_model(tmp_path, None))
    assert base.text(base.ours("Once")) == "<|endoftext|>Once"
    assert isinstance(refusal := base.ours([QUESTION]), RowError)
    assert "has no chat template" in str(refusal)
    assert not base.tokenizer()[1].shows_tools()


def test_a_separate_tokenizer_is_not_given_the_models_revision(jinja):
    spec = InferenceSpec(model=jinja.path, input_column="q", vllm_kwargs={"tokenizer": TEXT_MODEL})
    setup = EngineSetup(spec, Access(), revision="0" * 40)
    assert engine_arguments(setup, jinja.path, None)["tokenizer_revision"] == "main"
    assert Renderer(setup, jinja.path, has_own_template=False).tokenizer.bos_token == "<|im_start|>"
