"""Each workload's effect, on one real vLLM engine."""

import asyncio
import copy
import json
import math
import re
import shutil
from pathlib import Path
from typing import Literal

import pyarrow.parquet as pq
import pytest
from pydantic import BaseModel

from airflow_provider_rayllm import (
    ChatConfig,
    LoRAConfig,
    RawPromptConfig,
    SamplingParams,
    SharedPrefixConfig,
)
from airflow_provider_rayllm.engines.protocol import Request
from airflow_provider_rayllm.errors import ConfigError
from tests.support.dry import reference_penalties
from tests.support.engines import (
    ROUNDING,
    TEXT_MODEL,
    code_blocks,
    example_settings,
    needs_vllm,
    shared_engine,
    write_recipes,
)
from tests.support.pieces import prose

pytestmark = [pytest.mark.slow, needs_vllm]

GREEDY = {"temperature": 0, "max_tokens": 6}
ONE_TOKEN = {"temperature": 0, "max_tokens": 1}
LOOP = "The cat sat on the mat. " * 3 + "The cat sat"


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    with shared_engine(
        tmp_path_factory,
        model=TEXT_MODEL,
        enable_dry=True,
        lora_config={"column": "adapter", "max_lora_rank": 8},
        # So few tokens a step that prompts are read in chunks, and so few sequences that rows come and go.
        vllm_kwargs={"max_model_len": 512, "max_num_batched_tokens": 96, "max_num_seqs": 12},
    ) as engine:
        yield engine


@pytest.fixture(scope="module")
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(TEXT_MODEL)


@pytest.fixture(scope="module")
def reference():
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(TEXT_MODEL, dtype="float32").eval()


@pytest.fixture(scope="module")
def adapters(reference, tmp_path_factory):
    """A folder with two non-zero adapters, and the PEFT model that holds them."""
    import peft
    import torch

    torch.manual_seed(0)
    config = {
        "r": 4,
        "lora_alpha": 20,
        "target_modules": ["q_proj", "v_proj", "up_proj"],
        "init_lora_weights": False,
    }
    model = peft.get_peft_model(copy.deepcopy(reference), peft.LoraConfig(**config), adapter_name="formal")
    model.add_adapter("casual", peft.LoraConfig(**config))
    model.save_pretrained(folder := tmp_path_factory.mktemp("adapters"), save_embedding_layers=False)
    return folder, model.eval()


def logprobs_of(model, token_ids):
    import torch

    with torch.no_grad():
        return model(torch.tensor([token_ids])).logits[0].log_softmax(-1)


def chosen_ids(positions):
    return [next(one["token_id"] for one in position if one["chosen"]) for position in positions]


def user(text):
    return {"role": "user", "content": text}


CONVERSATION = [user("Hi"), {"role": "assistant", "content": "Hello."}, user("Ça va? 你好")]
OWN_TEMPLATE = "{{ greeting }}{% for message in messages %}[{{ message.content }}]{% endfor %}"


@pytest.mark.parametrize(
    ("value", "config", "messages", "options"),
    [
        ("Hi", None, [user("Hi")], {}),
        (
            "Hi",
            ChatConfig("Be brief.", "{who}: {input}"),
            [{"role": "system", "content": "Be brief."}, user("Ann: Hi")],
            {},
        ),
        (CONVERSATION, None, CONVERSATION, {}),
        ([user([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}])], None, None, {}),
        (
            "Hi",
            ChatConfig(chat_template=OWN_TEMPLATE, chat_template_kwargs={"greeting": "Hey"}),
            [user("Hi")],
            {"chat_template": OWN_TEMPLATE, "chat_template_kwargs": {"greeting": "Hey"}},
        ),
        (
            CONVERSATION[:2],
            ChatConfig(chat_template_kwargs={"continue_final_message": True}),
            None,
            {"continue_final_message": True, "add_generation_prompt": False},
        ),
    ],
    ids=["default", "system", "conversation", "parts", "own template", "continued"],
)
def test_token_ids_equal_those_of_vllms_chat_call(llm, value, config, messages, options):
    (row,) = llm.answer([{"q": value, "who": "Ann"}], prompt_config=config, sampling_params=ONE_TOKEN)
    expected = llm.chat_token_ids(messages or value, **options)
    assert llm.token_ids == [expected]
    assert row["response_prompt_tokens"] == len(expected)


def test_a_shared_prefix_is_read_from_the_cache(llm):
    questions = [f"Question {number}?" for number in range(6)]
    llm.answer(questions, sampling_params=ONE_TOKEN)
    assert llm.summary.cached_tokens <= 6 * 16  # the template's start, where blocks are that small
    llm.answer(
        questions, prompt_config=SharedPrefixConfig("Rules apply here. " * 30), sampling_params=ONE_TOKEN
    )
    assert llm.summary.cached_tokens >= 5 * 128


def test_bad_rows_are_error_rows_and_their_neighbours_are_answered(llm):
    rows = [
        {"q": "ok"},
        {"q": "word " * 600},
        {"q": ""},
        {"q": "ok", "own": json.dumps({"logit_bias": {"999999": 1}})},
        {"q": "ok", "own": json.dumps({"allowed_token_ids": [999999]})},
        {"q": "ok", "own": json.dumps({"stop_token_ids": [999999], "min_tokens": 1})},
        {"q": "ok", "own": json.dumps({"top_k": 2**70, "temperature": 1})},
        {"q": "ok", "own": json.dumps({"repetition_detection": {"no_such": 1}})},
        {
            "q": "ok",
            "own": json.dumps({"structured_outputs": {"json_object": True, "disable_any_whitespace": True}}),
        },
        {"q": "also ok"},
    ]
    output = llm.answer(rows, sampling_params=ONE_TOKEN, sampling_column="own")
    assert [row["response_error"] is None for row in output] == [True, *[False] * 8, True]
    assert "too long" in output[1]["response_error"]


@pytest.mark.parametrize(("side", "kept", "cut"), [("left", "Omega", "Alpha"), ("right", "Alpha", "Omega")])
def test_truncation_cuts_the_text_and_keeps_the_chat_template(llm, tokenizer, side, kept, cut):
    (row,) = llm.answer(
        ["Alpha " + "word " * 600 + "Omega"],
        truncate_prompts=side,
        sampling_params={**GREEDY, "max_tokens": 256, "stop": list("aeiou")},
    )
    sent = tokenizer.decode(llm.token_ids[0])
    assert (row["response_prompt_tokens"], row["response_error"]) == (256, None)
    assert kept in sent
    assert cut not in sent
    assert sent.startswith("<|im_start|>system")
    assert sent.endswith("<|im_start|>assistant\n")


def test_logprobs_agree_with_transformers(llm, reference, tokenizer):
    sampling = {"temperature": 1.5, "seed": 1, "max_tokens": 6, "logprobs": 3, "prompt_logprobs": 2}
    (row,) = llm.answer(["Purple monkeys dislike"], prompt_config=RawPromptConfig(), sampling_params=sampling)
    prompt, answer = row["response_prompt_logprobs"], row["response_logprobs"]
    assert prompt[0] == []
    assert chosen_ids(prompt[1:]) == llm.token_ids[0][1:]
    assert {len(position) for position in prompt[1:]} <= {2, 3}
    assert 4 in {len(position) for position in answer}, "a sampled token outside the top three is kept"
    assert tokenizer.decode(chosen_ids(answer)) == row["response"]
    expected = logprobs_of(reference, llm.token_ids[0] + chosen_ids(answer))
    for position, values in zip(prompt[1:] + answer, expected, strict=False):
        assert [one["token_id"] for one in position[:2]] == values.topk(2).indices.tolist()
        for one in position:
            assert one["logprob"] == pytest.approx(values[one["token_id"]].item(), abs=1e-3 * ROUNDING)
            assert one["prob"] == pytest.approx(math.exp(one["logprob"]))
            assert one["token"] == tokenizer.decode([one["token_id"]])


def test_tokens_are_decoded_even_when_vllm_decodes_none(llm):
    (row,) = llm.answer(["Hi"], sampling_params={**ONE_TOKEN, "logprobs": 2, "detokenize": False})
    assert all(one["token"] for one in row["response_logprobs"][0])


def test_each_rows_adapter_answers_as_in_peft(llm, adapters, reference):
    folder, peft_model = adapters
    names = ["formal", "casual", None, "absent"]
    output = llm.answer(
        [{"q": "Name a fruit.", "adapter": name} for name in names],
        lora_config=LoRAConfig(column="adapter", root=str(folder), max_lora_rank=8),
        sampling_params={**GREEDY, "logprobs": 0},
    )
    prompt, answers = llm.token_ids[0], []
    for name, row in zip(names[:3], output, strict=False):
        answers.append(ids := chosen_ids(row["response_logprobs"]))
        if name:
            peft_model.set_adapter(name)
        expected = logprobs_of(peft_model if name else reference, prompt + ids)[len(prompt) - 1 : -1]
        assert ids == expected.argmax(-1).tolist()
        found = [position[0]["logprob"] for position in row["response_logprobs"]]
        assert found == pytest.approx(expected.amax(-1).tolist(), abs=5e-3 * ROUNDING)
    assert len(set(map(tuple, answers))) == 3
    assert output[3]["response"] is None
    assert "Cannot use the adapter 'absent'" in output[3]["response_error"]

    (whole_job,) = llm.answer(
        ["Name a fruit."], lora_config=LoRAConfig(str(folder / "casual")), sampling_params=GREEDY
    )
    assert whole_job["response"] == output[1]["response"]


def test_between_two_jobs_the_engine_drops_requests_and_adapters(llm, adapters):
    settings = {"lora_config": LoRAConfig(str(adapters[0] / "casual")), "sampling_params": GREEDY}
    (before,) = llm.answer(["Name a fruit."], **settings)

    async def hand_over(engine):
        endless = Request(SamplingParams(max_tokens=400, ignore_eos=True), token_ids=[1, 2, 3])
        running = asyncio.create_task(engine.answer(endless))
        while not engine.tokens_so_far(endless):
            await asyncio.sleep(0.01)
        running.cancel()
        await engine.reset()
        with pytest.raises(ConfigError, match="stop_token_ids holds 99999"):
            await engine.start(Request(SamplingParams(stop_token_ids=[99999])))
        await asyncio.sleep(0.3)
        last_token_at = engine.load.last_progress
        await asyncio.sleep(0.5)
        return list(await engine._llm.list_loras()), engine.load.last_progress - last_token_at

    assert llm.directly(hand_over) == ([], 0)
    (after,) = llm.answer(["Name a fruit."], **settings)
    assert after["response"] == before["response"]


def test_an_adapter_that_only_vllm_can_refuse_leaves_the_engine_alive(llm, adapters, tmp_path):
    import numpy as np
    from safetensors.numpy import save_file

    folder = shutil.copytree(adapters[0] / "formal", tmp_path / "odd")
    names = [f"base_model.model.model.layers.0.mlp.experts.0.up_proj.lora_{half}.weight" for half in "AB"]
    save_file({name: np.ones((4, 4), "f") for name in names}, folder / "adapter_model.safetensors")
    rows = [{"q": "Hi", "adapter": "odd"}, {"q": "Hi", "adapter": None}]
    lora = LoRAConfig(column="adapter", root=str(tmp_path))
    odd, plain = llm.answer(rows, lora_config=lora, sampling_params=ONE_TOKEN)
    assert "vLLM refused" in odd["response_error"]
    assert plain["response"]


def test_seeded_answers_do_not_depend_on_sharding_or_resuming(llm):
    rows, sampling = ["Invent a word."] * 8, {"temperature": 1.2, "seed": 5, "max_tokens": 5}
    whole = [row["response"] for row in llm.answer(rows, sampling_params=sampling)]
    assert len(set(whole)) > 4

    job = {**llm.files(rows), "sampling_params": sampling, "rows_per_shard": 3}
    llm.stop_after = 4
    assert llm.run(**job).state == "stopped"
    assert [row["response"] for row in llm.output({**job, "num_workers": 2})] == whole
    assert (llm.summary.rows_resumed, len(llm.token_ids)) == (4, 4)
    assert [row["response"] for row in llm.answer(rows, sampling_params={**sampling, "seed": 6})] != whole


def test_a_seed_holds_in_a_prompt_read_in_chunks_and_beside_unseeded_rows(llm):
    def answer(*neighbours):
        rows = [*neighbours, {"q": f"{'Think. ' * 40}Invent a word.", "own": {"seed": 9}}]
        sampling = {"temperature": 1.5, "max_tokens": 6}
        return llm.answer(rows, sampling_params=sampling, sampling_column="own")[-1]["response"]

    assert answer() == answer({"q": "Hi"}, {"q": "Hello there"}) is not None


def test_vllms_own_sampling_class_and_its_fields_take_effect(llm, tokenizer):
    import vllm

    (banana,) = tokenizer.encode(" banana")
    forced = vllm.SamplingParams(temperature=0, max_tokens=3, logit_bias={banana: 100})
    assert llm.answer(["Hi"], sampling_params=forced)[0]["response"] == " banana" * 3
    own = [None, {"stop": ["Paris"]}, {"bad_words": ["Paris", " Paris"]}, {"max_tokens": 2}]
    plain, stopped, avoided, short = llm.answer(
        [{"q": "What is the capital of France?", "own": settings} for settings in own],
        sampling_params={"temperature": 0, "max_tokens": 8},
        sampling_column="own",
    )
    assert "Paris" in plain["response"]
    assert (stopped["response"], stopped["response_finish_reason"]) == (
        plain["response"].split("Paris")[0],
        "stop",
    )
    assert "Paris" not in avoided["response"]
    assert (short["response_generated_tokens"], short["response_finish_reason"]) == (2, "length")


def test_dry_picks_the_tokens_of_its_definition_while_the_batch_changes(llm, reference, tokenizer):
    """Rows of different lengths and settings, more than the engine runs at once, so vLLM moves them about."""
    own = [
        {"dry_multiplier": (0.8, 0.0, 0.2)[number % 3], "max_tokens": 4 + number * 5 % 11}
        for number in range(16)
    ]
    prompts = [f"{'Part one: ' * (number % 4)}{LOOP}"[number:] for number in range(16)]
    output = llm.answer(
        [{"q": prompt, "own": settings} for prompt, settings in zip(prompts, own, strict=True)],
        prompt_config=RawPromptConfig(),
        sampling_params={"temperature": 0, "logprobs": 0},
        sampling_column="own",
    )
    breakers = {token for token in range(len(tokenizer)) if re.search(r'[\n:"*]', tokenizer.decode([token]))}
    for prompt, settings, row in zip(prompts, own, output, strict=True):
        start, ids = (
            len(tokenizer.encode(prompt)),
            tokenizer.encode(prompt) + chosen_ids(row["response_logprobs"]),
        )
        dry = {"multiplier": settings["dry_multiplier"], "base": 1.75, "allowed_length": 2, "last_n": -1}
        for length, values in enumerate(logprobs_of(reference, ids)[start - 1 : -1], start):
            for token, penalty in reference_penalties(ids[:length], breakers=breakers, **dry).items():
                values[token] -= penalty
            assert values[ids[length]] > values.max() - 1e-3 * ROUNDING


class Animal(BaseModel):
    kind: Literal["cat", "dog"]
    wild: bool


def structured(llm, constraint, max_tokens=40, **settings):
    sampling = {"temperature": 0, "max_tokens": max_tokens, "structured_outputs": constraint}
    return llm.answer(["Describe a cat as JSON."], sampling_params=sampling, **settings)[0]


def test_a_pydantic_model_gives_a_typed_column(llm):
    row = structured(llm, {"json": Animal}, typed_output=True)
    assert row["response_parsed"] == Animal.model_validate_json(row["response"]).model_dump()


def test_a_regex_constrains_the_answer(llm):
    row = structured(llm, {"regex": r"[0-9]{3}-[a-z]{2}"})
    assert re.fullmatch(r"[0-9]{3}-[a-z]{2}", row["response"])


def test_a_structured_answer_that_is_cut_off_is_flagged_and_counted(llm):
    row = structured(llm, {"json": Animal}, max_tokens=5, typed_output=True)
    assert (row["response_finish_reason"], row["response_parsed"]) == ("length", None)
    assert "cut off" in row["response_error"]
    assert (llm.summary.rows_truncated, llm.summary.rows_failed) == (1, 1)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "integer", "minimum": 0, "maximum": 20_000_000_000},
        {"type": "integer", "minimum": -(10**30), "maximum": 10**30},
        {"type": "integer", "minimum": 5, "maximum": 1},
        {"type": "no such type"},
        {"$ref": "#/$defs/absent"},
    ],
    ids=["large", "huge", "empty", "unknown type", "dangling"],
)
def test_a_difficult_schema_gives_a_valid_answer_or_an_error_row_and_the_engine_lives(llm, schema):
    rows = [{"q": "A number?", "own": json.dumps({"structured_outputs": {"json": schema}})}, {"q": "Hi"}]
    hard, neighbour = llm.answer(rows, sampling_params={**GREEDY, "max_tokens": 14}, sampling_column="own")
    assert hard["response_error"] or schema["minimum"] <= int(hard["response"]) <= schema["maximum"]
    assert neighbour["response_error"] is None
    assert llm.summary.engine_restarts == 0


def test_the_features_work_together_and_across_a_resume(llm, adapters):
    rows = [{"q": f"Pet {number}?", "adapter": ("formal", "casual", None)[number % 3]} for number in range(6)]
    sampling = {"n": 2, "temperature": 1, "seed": 3, "logprobs": 1, "dry_multiplier": 0.8, "max_tokens": 12}
    settings = {
        "prompt_config": SharedPrefixConfig("Name pets. ", system_prompt="Be brief."),
        "lora_config": LoRAConfig(column="adapter", root=str(adapters[0])),
        "sampling_params": {**sampling, "structured_outputs": {"json": {"enum": ["cat", "dog", "fish"]}}},
        "typed_output": True,
    }
    whole = llm.answer(rows, **settings)
    job = {**llm.files(rows), **settings}
    llm.stop_after = 3
    assert llm.run(**job).state == "stopped"
    resumed = llm.output(job)
    assert llm.summary.rows_resumed == 3
    for first, second in zip(whole, resumed, strict=True):
        assert second["response_parsed"] == first["response_parsed"] == json.loads(first["response"])
        assert [chosen_ids(one["logprobs"]) for one in second["response_choices"]] == [
            chosen_ids(one["logprobs"]) for one in first["response_choices"]
        ]


@pytest.fixture
def example(llm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda page, **changes: llm.output({**example_settings(page), **changes})


def test_the_prompts_example(example):
    france, japan = example("prompts")
    assert "Paris" in france["response"]
    assert "Tokyo" in japan["response"]


def test_the_lora_example(example, adapters):
    Path("adapters").symlink_to(adapters[0])
    assert len({row["response"] for row in example("lora")}) == 3


def test_the_sampling_example_gives_every_answer(example):
    color, animal = example("sampling")
    assert len({choice["text"] for choice in color["response_choices"]}) == 3
    assert color["response"] == color["response_choices"][0]["text"]
    assert [choice["generated_tokens"] for choice in animal["response_choices"]] == [3, 3, 3]
    assert animal["response_generated_tokens"] == 9


def test_the_logprobs_example_in_parquet_and_jsonl(example, llm):
    import duckdb

    rows = example("sampling#Logprobs")
    for _review, response, confidence in duckdb.sql(code_blocks("sampling#Logprobs", "sql")[0]).fetchall():
        assert response in ("Yes", "No")
        assert 0 < confidence < 1
    llm.run(**{**example_settings("sampling#Logprobs"), "output_format": "jsonl", "output_path": "lines"})
    lines = [
        json.loads(line) for file in Path("lines").glob("*.jsonl") for line in file.read_text().splitlines()
    ]
    assert [chosen_ids(row["response_logprobs"]) for row in lines] == [
        chosen_ids(row["response_logprobs"]) for row in rows
    ]


def test_the_dry_example_breaks_a_greedy_loop(example):
    (looping,) = example(
        "sampling#DRY", output_path="plain", sampling_params={"temperature": 0, "max_tokens": 24}
    )
    (varied,) = example("sampling#DRY")
    assert looping["response"].count("cat sat on the mat") >= 2
    assert "cat sat on the mat" not in varied["response"]


def test_the_structured_output_example(example):
    (row,) = example("structured-output")
    assert row["response"] == json.loads(row["response_text"])
    assert str(pq.read_table("out").schema.field("response").type) == "struct<city: string, capital: bool>"


@pytest.mark.parametrize("answers", [1, 2])
def test_a_request_shows_its_progress_and_ends_in_vllm_when_cancelled(llm, answers):
    async def use(engine):
        request = Request(SamplingParams(n=answers, max_tokens=400, ignore_eos=True), token_ids=[5, 6])
        answering = asyncio.create_task(engine.answer(request))
        counts = [engine.tokens_so_far(request)]
        async with asyncio.timeout(60):
            while len(set(counts)) < 3:
                await asyncio.sleep(0.01)
                counts.append(engine.tokens_so_far(request))
        answering.cancel()
        await asyncio.wait([answering])
        return counts, engine._llm.output_processor.get_num_unfinished_requests()

    counts, left_in_vllm = llm.directly(use)
    assert (counts[0], counts, left_in_vllm) == (0, sorted(counts), 0)


def test_more_stops_and_bad_words_than_vllms_server_takes(llm):
    many = {"stop": [f"stop {n}" for n in range(9)], "bad_words": [f"word{n}" for n in range(150)]}
    assert llm.answer(["Hi"], sampling_params=ONE_TOKEN | many)[0]["response_error"] is None


@pytest.mark.parametrize(
    ("sampling", "cause"),
    [
        ({"temperature": 1, "top_k": 2**70}, "vLLM refused"),
        ({"logprobs": 100}, "greater than max allowed"),
        ({"structured_outputs": {"grammar": "root ::= ("}}, "rammar"),
    ],
)
def test_what_vllm_would_refuse_for_every_row_is_refused_at_the_start(llm, sampling, cause):
    with pytest.raises(ConfigError, match=f"No row can be answered(?s:.*){cause}"):
        llm.directly(lambda engine: engine.start(Request(SamplingParams(**sampling))))


def test_a_bug_of_ours_is_neither_an_error_row_nor_an_engines_death(llm, mocker):
    mocker.patch("airflow_provider_rayllm.engines.vllm.engine.to_completion", side_effect=KeyError("bug"))
    with pytest.raises(KeyError, match="bug"):
        llm.directly(lambda engine: engine.answer(Request(SamplingParams(max_tokens=1), token_ids=[5])))


def test_classify_gives_transformers_probabilities_from_one_pass(
    llm, reference, tokenizer, monkeypatch, tmp_path
):
    monkeypatch.chdir(tmp_path)
    settings = example_settings("classify")
    rows = llm.output(settings)
    first_tokens = [tokenizer.encode(label)[0] for label in settings["labels"]]
    for row in rows:
        prompt = llm.chat_token_ids([user(settings["template"].format(input=row["review"]))])
        expected = logprobs_of(reference, prompt)[-1, first_tokens].softmax(-1)
        assert list(row["response_probabilities"].values()) == pytest.approx(
            expected.tolist(), abs=1e-3 * ROUNDING
        )
        assert row["response"] == settings["labels"][expected.argmax()]
        assert row["response_prompt_tokens"] == len(prompt)


def test_a_job_whose_labels_the_model_would_never_write_fails(llm):
    job = llm.files([f"Is {number} even? Answer Yes or No." for number in range(3)])
    summary = llm.run(**job, task="classify", labels=["Zebra 1", "Zebra 2"], max_failed_rows=0)
    assert (summary.state, summary.rows_failed) == ("failed", 3)
    assert "hardly ever start its answer" in summary.model_dump_json()


def test_classify_tells_apart_labels_that_start_alike(llm, reference, tokenizer):
    labels = [" New York", " New Delhi", " New York City", " Paris"]
    prompts = ["The capital of India is", "The Statue of Liberty stands in"]
    rows = llm.answer(prompts, task="classify", labels=labels, prompt_config=RawPromptConfig())
    assert rows[0]["response"] == " New Delhi"
    assert rows[1]["response"].startswith(" New York")
    new, york, city, delhi, paris = tokenizer.encode(" New York City Delhi Paris")
    for row, prompt in zip(rows, prompts, strict=True):
        first, second, third = logprobs_of(reference, [*tokenizer.encode(prompt), new, york])[-3:]
        to_new, to_paris = first[[new, paris]].softmax(-1).tolist()
        to_york, to_delhi = (to_new * second[[york, delhi]].softmax(-1)).tolist()
        to_city = to_york * third[city].exp().item()
        expected = [to_york - to_city, to_delhi, to_city, to_paris]
        found = list(row["response_probabilities"].values())
        assert found == pytest.approx(expected, abs=0.01 + 1e-3 * ROUNDING)  # unlikely forks are not asked


@pytest.fixture
def recipe(llm, tmp_path, monkeypatch):
    """Runs a function of the manual, as it stands there."""
    write_recipes(tmp_path)
    monkeypatch.chdir(tmp_path)
    return lambda name, rows, **settings: llm.answer(
        rows, row_function=name, input_column=None, sampling_params=GREEDY, **settings
    )


def test_the_recipe_for_long_documents(llm, recipe):
    source = Path("summaries.py")  # this engine's context is smaller than the recipe's parts
    source.write_text(source.read_text().replace("2000", "40").replace("=300", "=6"))
    article = "\n\n".join(f"On day {day} the ship sailed north, and the crew saw ice." for day in range(6))
    (row,) = recipe("summaries:summarize", [{"article": article}])
    assert (row["response"]["parts"], len(llm.token_ids)) == (4, 5)
    assert row["response"]["text"]
    assert row["response_prompt_tokens"] == sum(map(len, llm.token_ids))


def test_the_recipe_that_asks_again(llm, recipe):
    rows = recipe("totals:total", [{"invoice": "Total: 12.50"}, {"invoice": "Nothing was bought."}])
    assert [(row["response"], row["response_error"]) for row in rows] == [(12.5, None), (None, None)]
    assert len(llm.token_ids) >= 1 + 3


def test_a_row_function_gets_a_label_and_a_typed_answer(llm, recipe):
    Path("typed.py").write_text(
        "from pydantic import BaseModel\n"
        "class Fact(BaseModel, extra='forbid'):\n    is_a_city: bool\n"
        "async def both(row, llm) -> list[float]:\n"
        "    label = await llm.classify(row['text'], ['Paris', 'The'])\n"
        "    answer = await llm.generate(label, output_schema=Fact, max_tokens=40)\n"
        "    return [label.probabilities['Paris'], isinstance(answer.parsed, Fact) * 1]\n"
    )
    text = "What is the capital of France?"
    (row,) = recipe("typed:both", [{"text": text}])
    (plain,) = llm.answer([text], task="classify", labels=["Paris", "The"])
    assert row["response_error"] is None
    assert row["response"] == pytest.approx([plain["response_probabilities"]["Paris"], 1], abs=0.01)


def test_the_recipe_with_a_tool(llm, recipe, tokenizer):
    rows = [{"question": "Where is my order B2?"}]
    (row,) = llm.answer(
        rows, row_function="orders:reply", input_column=None, sampling_params=GREEDY | {"max_tokens": 24}
    )
    assert (row["response_error"], len(llm.token_ids)) == (None, 2)
    assert re.search("tool\n(out for delivery|held at customs)", tokenizer.decode(llm.token_ids[1]))


def test_pieces_leave_room_for_the_answer_and_each_sample_is_a_row(llm):
    text, sampling = prose(0, 6), {"n": 2, "temperature": 1, "max_tokens": 4}
    asked = {"chunk": {}, "explode": True, "sampling_params": sampling, "template": "Sum up: {input}"}
    rows = llm.answer([text], **asked, vllm_kwargs={"max_model_len": 128})
    assert "".join(row["q"] for row in rows[::2]) == text
    assert 90 < max(map(len, llm.token_ids)) <= 128 - 4
    assert [row["response_index"] for row in rows] == [0, 1] * len(llm.token_ids)
    assert sum(row["response_generated_tokens"] for row in rows) == llm.summary.generated_tokens
