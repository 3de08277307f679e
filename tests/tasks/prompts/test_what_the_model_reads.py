"""Cut prompts and the start of an answer, on real tokenizers and with no engine."""

import json
import pickle
import shutil
from pathlib import Path

import pytest

from airflow_provider_rayllm.engines.protocol import EngineSetup
from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.planner import chat_format
from airflow_provider_rayllm.planner.fingerprint import AT_THE_ANSWER, differences
from airflow_provider_rayllm.planner.model import resolve_model
from airflow_provider_rayllm.spec.access import Access
from airflow_provider_rayllm.spec.inference import InferenceSpec
from airflow_provider_rayllm.tasks.prompt import PromptBuilder
from airflow_provider_rayllm.tasks.renderer import TransformersRenderer
from airflow_provider_rayllm.tasks.tokenize import PromptTokenizer
from tests.support.engines import TEXT_MODEL, needs_vllm

pytestmark = [pytest.mark.slow, needs_vllm]

LONG = "Alpha " + "word " * 300 + "Omega"
CLASSIFY = {"task": "classify", "labels": ["Positive", "Negative"]}


def template(prompt, before_an_answer):
    """One that ends as those of the models named below do."""
    return (
        "{% for one in messages %}{% if one.role == 'user' %}<user>{{ one.content }}"
        f"{{% else %}}{{{{ {before_an_answer!r} + one.content }}}}<end>{{% endif %}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{{{{ {prompt} }}}}{{% endif %}}"
    )


class Model:
    def __init__(self, path):
        self.path = str(path)
        self.renderer = TransformersRenderer(EngineSetup(self.spec(), Access()), self.path, False)
        self.tokens = self.renderer.tokenizer.convert_ids_to_tokens

    def spec(self, **settings):
        return InferenceSpec.parse({"model": self.path, "input_column": "q", **settings})

    def ids(self, row, length=None, **settings):
        spec = self.spec(**settings)
        request = PromptBuilder(spec).build(row if isinstance(row, dict) else {"q": row}, "")
        (ids,) = PromptTokenizer(self.renderer, spec, self.path).encode([request], length)
        return pickle.loads(pickle.dumps(ids))  # as from the actors' pool

    def cut(self, row, side, **settings):
        ids = self.ids(row, 100, truncate_prompts=side, sampling_params={"max_tokens": 1}, **settings)
        assert ids.is_cut
        assert 97 <= len(ids) <= 99
        return self.renderer.tokenizer.decode(ids)


@pytest.fixture(scope="module")
def smol():
    return Model(TEXT_MODEL)


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    """Mistral 7B's SentencePiece."""
    import mistral_common

    folder = tmp_path_factory.mktemp("pieces")
    shutil.copyfile(
        Path(mistral_common.__file__).parent / "data/tokenizer.model.v1", folder / "tokenizer.model"
    )
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"}))
    return Model(folder)


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_longest_of_a_rows_texts_are_cut_first(smol, side):
    row = {"q": "Who wrote it?", "a": LONG, "b": LONG}
    text = smol.cut(row, side, template="A: {a}\nB: {b}\n{input}")
    assert "\nWho wrote it?<|im_end|>" in text
    assert text.count("Omega" if side == "left" else "Alpha") == 2


@pytest.mark.parametrize("row", [LONG, [{"role": "user", "content": LONG}]], ids=["text", "conversation"])
def test_a_prefix_and_a_variable_are_not_the_rows_text(smol, row):
    assert "user\nRules. word" in smol.cut(row, "left", prompt_config={"prefix": "Rules. "})
    settings = {"template": "{rules} {input}", "template_vars": {"rules": "Be brief. " * 10}}
    assert "Be brief. " * 10 in smol.cut(row, "left", **settings)


def test_a_conversation_is_cut_in_its_last_message(smol):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]
    config = {"prefix": "Rules. ", "template": "{input} Well?"}
    text = smol.cut([*turns, {"role": "user", "content": LONG}], "right", prompt_config=config)
    assert (text.count("Rules. "), "Rules. Hi" in text, "word Well?" in text) == (1, True, True)
    text = smol.cut([turns[0], {"role": "assistant", "content": LONG}], "right", prompt_config=config)
    assert ("Rules. Hi Well?" in text, "assistant\nAlpha" in text) == (True, True)


def test_a_template_that_leaves_no_room_is_an_error_and_is_not_cut(smol):
    refusal = smol.ids("Short.", 100, truncate_prompts="right", task="embed", template=LONG + "{input}")
    assert "cutting the row's text does not make it fit" in str(refusal)


@pytest.mark.parametrize(
    ("prompt", "before_an_answer", "ending"),
    [
        pytest.param("'<bot>'", "<bot>", "<bot>", id="Llama 3"),
        pytest.param("'<bot><think>\\n'", "<bot>", "<bot><think>\n\n</think>\n\n", id="DeepSeek R1"),
        pytest.param("'<bot><think>'", "<bot><think></think>", "<bot><think></think>", id="GLM 5.3"),
        pytest.param(
            "'</think>' if enable_thinking is false else '<think>'", "</think>", "</think>", id="GLM 4.7"
        ),
        pytest.param(
            "'<bot>'", "<bot><|channel|>final<|message|>", "<bot><|channel|>final<|message|>", id="gpt-oss"
        ),
    ],
)
def test_a_label_is_read_where_the_answer_starts(smol, prompt, before_an_answer, ending):
    ids = smol.ids("Good?", prompt_config={"chat_template": template(prompt, before_an_answer)}, **CLASSIFY)
    assert smol.renderer.tokenizer.decode(ids) == f"<user>Good?{ending}"


def test_a_raw_prompt_that_opens_the_thinking_is_closed(smol):
    ids = smol.ids("Good?", prompt_config={"type": "raw", "template": "{input}<think>"}, **CLASSIFY)
    assert smol.renderer.tokenizer.decode(ids) == "Good?<think></think>\n\n"


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        pytest.param(
            {"chat_template": template("'<bot>\\n'", "<bot>\n")}, ["1", "yes", "▁no"], id="TinyLlama"
        ),
        pytest.param(
            {"chat_template": template("'[/INST]'", "[/INST] ")}, ["▁ 1", "▁yes", "▁no"], id="Mistral"
        ),
        pytest.param({"type": "raw", "template": "{input}\nAnswer:"}, ["1", "yes", "▁no"], id="raw"),
    ],
)
def test_sentencepiece_gives_a_label_a_space_only_where_the_text_has_one(pieces, config, expected):
    ids = pieces.ids("Good?", prompt_config=config, task="classify", labels=["1", "yes", " no"])
    assert [" ".join(pieces.tokens(list(label))) for label in ids.labels] == expected


def test_labels_with_equal_tokens_are_refused_before_an_engine_starts(pieces):
    config = {"chat_template": template("''", " ")}
    with pytest.raises(ConfigError, match="cannot tell ' yes' from 'yes'"):
        pieces.ids("Good?", prompt_config=config, task="classify", labels=["yes", " yes"])


def test_stored_labels_count_only_if_they_were_read_at_the_same_place(
    smol, pieces, mocker, monkeypatch, tmp_path
):
    monkeypatch.setenv("RAYLLM_CACHE", str(tmp_path))
    mocker.patch.object(
        chat_format,
        "TransformersRenderer",
        lambda _, path, __: (smol if path == smol.path else pieces).renderer,
    )

    def is_marked(model, **config):
        return (
            AT_THE_ANSWER
            in resolve_model(model.spec(prompt_config=config or None, **CLASSIFY), Access()).settings
        )

    switch = template("'<think></think>' if enable_thinking is false else '<think>'", "<think></think>")
    assert not is_marked(smol)
    assert not is_marked(smol, type="raw")
    assert not is_marked(smol, chat_template=switch, chat_template_kwargs={"enable_thinking": False})
    assert is_marked(smol, chat_template=switch)
    assert not is_marked(pieces, chat_template=template("'[/INST]'", "[/INST] "))
    assert is_marked(pieces, chat_template=template("'<bot>\\n'", "<bot>\n"))
    assert differences({}, {AT_THE_ANSWER: True})
