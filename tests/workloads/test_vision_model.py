import base64
import io
import re

import pytest
from PIL import Image

from airflow_provider_rayllm import MultimodalConfig
from tests.support.engines import VISION_MODEL, example_settings, needs_vllm, shared_engine

pytestmark = [pytest.mark.slow, needs_vllm]

# The fewest tiles that vLLM takes for this model. It encodes each distinct image once.
WIDE = (128, 64)
QUESTION = "What color is this image?"
COLOR = {"type": "object", "properties": {"color": {"enum": ["red", "blue"]}}, "required": ["color"]}
COMPACT_JSON = {"json": {**COLOR, "additionalProperties": False}, "disable_any_whitespace": True}
SHORT = {"temperature": 0, "max_tokens": 8}


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    with shared_engine(
        tmp_path_factory,
        model=VISION_MODEL,
        sampling_params={"structured_outputs": COMPACT_JSON},
        prompt_config=MultimodalConfig(max_images_per_row=2),
        vllm_kwargs={
            "mm_processor_kwargs": {"size": {"longest_edge": 1024}},
            "max_model_len": 1024,
            "max_num_batched_tokens": 1024,
            "skip_mm_profiling": True,
        },
    ) as engine:
        yield engine


def uri(color):
    Image.new("RGB", WIDE, color).save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def test_the_images_example(llm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", WIDE, "red").save("red.png")
    (row,) = llm.output(example_settings("images"))
    assert "red" in row["response"].lower()


@pytest.mark.extended
def test_the_model_sees_each_page_of_a_scan(llm, tmp_path):
    (folder := tmp_path / "in").mkdir()
    for name, colors in (("a.pdf", ("red", "blue")), ("b.tiff", ("blue", "red"))):
        first, second = (Image.new("RGB", WIDE, color) for color in colors)
        first.save(folder / name, save_all=True, append_images=[second])
    paths = {"input_path": str(folder), "output_path": str(tmp_path / "out"), "input_column": "image"}
    asked = {"prompt_config": MultimodalConfig("{image}" + QUESTION), "sampling_params": SHORT}
    rows = llm.output({**paths, **asked, "input_options": {"format": "pages"}})
    assert [(row["path"], row["page"], *re.findall("red|blue", row["response"].lower())) for row in rows] == [
        *(("a.pdf", 1, "red"), ("a.pdf", 2, "blue")),
        *(("b.tiff", 1, "blue"), ("b.tiff", 2, "red")),
    ]


@pytest.mark.parametrize("system_prompt", [None, "Be brief."])
def test_the_model_sees_the_image_with_and_without_a_system_prompt(llm, system_prompt):
    config = MultimodalConfig("{image}" + QUESTION, system_prompt=system_prompt)
    rows = [uri("red"), "missing.png", uri("blue"), "data:image/png;base64,AAAA"]
    red, missing, blue, broken = llm.answer(rows, prompt_config=config, sampling_params=SHORT)
    assert "red" in red["response"].lower()
    assert "blue" in blue["response"].lower()
    assert "no such file" in missing["response_error"]
    assert "Cannot load the image" in broken["response_error"]


def test_images_go_with_typed_output_without_free_whitespace(llm):
    rows = llm.answer(
        [uri("red"), uri("blue")],
        prompt_config=MultimodalConfig("{image}" + QUESTION),
        sampling_params={"temperature": 0, "max_tokens": 20, "structured_outputs": COMPACT_JSON},
        typed_output=True,
    )
    assert [row["response"] for row in rows] == ['{"color":"red"}', '{"color":"blue"}']
    assert rows[1]["response_parsed"] == {"color": "blue"}


def test_two_images_and_a_conversation_give_the_tokens_of_vllms_chat_call(llm):
    parts = [{"type": "image_url", "image_url": {"url": uri(color)}} for color in ("red", "blue")]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [*parts, {"type": "text", "text": QUESTION}]},
    ]
    sampling = {"temperature": 0, "max_tokens": 1, "prompt_logprobs": 0}
    (listed,) = llm.answer(
        [{"q": QUESTION, "pictures": [uri("red"), uri("blue")]}],
        prompt_config=MultimodalConfig("{image}{input}", image_column="pictures", system_prompt="Be brief."),
        sampling_params=sampling,
    )
    sent = llm.token_ids
    conversation = {
        "q": [{"role": "system", "content": [{"type": "text", "text": "Be brief."}]}, messages[1]],
        "pictures": None,
    }
    llm.answer(
        [conversation], prompt_config=MultimodalConfig(image_column="pictures"), sampling_params=sampling
    )
    assert llm.token_ids == sent
    seen = [
        one["token_id"]
        for position in listed["response_prompt_logprobs"]
        for one in position
        if one["chosen"]
    ]
    assert seen == llm.chat_token_ids(messages)[1:]


def test_text_that_imitates_an_image_is_an_error_row_or_an_answer_and_the_engine_lives(llm):
    config = MultimodalConfig("{image}{input}", image_column="picture")
    rows = [{"q": text, "picture": uri("red")} for text in ("<image><image> What?", QUESTION)]
    odd, plain = llm.answer(rows, prompt_config=config, sampling_params=SHORT)
    assert odd["response_error"] or odd["response"]
    assert "red" in plain["response"].lower()
    assert llm.summary.engine_restarts == 0
