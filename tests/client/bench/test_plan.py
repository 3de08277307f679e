import json
from collections import Counter
from pathlib import Path
from random import Random

import pyarrow.parquet as pq
import pytest

from airflow_provider_rayllm.client.bench.models import BenchTokenizer
from airflow_provider_rayllm.client.bench.plan import DEFAULT_TOKENIZER
from airflow_provider_rayllm.client.bench.systems.peers import read_requests
from airflow_provider_rayllm.client.bench.workloads import WORKLOADS
from airflow_provider_rayllm.errors import ConfigError, InputError

CHAT_TEMPLATE_TOKENS = 30


def contents(plan):
    return [request["messages"][-1]["content"] for request in read_requests(plan.legs[0].spec)]


def lengths(plan):
    return [request["sampling_params"]["max_tokens"] for request in read_requests(plan.legs[0].spec)]


@pytest.mark.slow
def test_chat_has_two_million_prompt_tokens_that_fit_the_model():
    tokenizer, chat = BenchTokenizer(DEFAULT_TOKENIZER), WORKLOADS["chat"]
    prompts = chat.make_prompts(Random(0), tokenizer.one_token_words(), chat.rows)
    tokens = [tokenizer.count_tokens(prompt.content) + CHAT_TEMPLATE_TOKENS for prompt in prompts]
    assert sum(tokens) == pytest.approx(2_000_000, rel=0.025)
    assert max(tokens) + chat.max_tokens <= 2048


def test_the_seed_alone_decides_the_prompts(plan):
    first = contents(plan())
    assert contents(plan()) == first
    assert contents(plan(seed=1)) != first


def test_shared_prefix_scatters_six_questions_on_each_document(plan):
    documents = [text.split("\n\n")[0] for text in contents(plan(workload="shared-prefix", prompts=30))]
    assert list(Counter(documents).values()) == [6] * 5
    assert {len(document.split()) for document in documents} == {2000}
    assert len(set(documents[:6])) > 1


def test_spread_puts_the_questions_on_a_document_in_several_of_eight_files(plan):
    folder = Path(plan(workload="shared-prefix-spread", prompts=48).legs[0].spec.input_path)
    files = [{text[:200] for text in pq.read_table(file)["prompt"].to_pylist()} for file in folder.iterdir()]
    assert len(files) == 8
    assert all(sum(document in file for file in files) > 1 for document in set().union(*files))


@pytest.mark.parametrize("workload", ["classify", "extract"])
def test_the_peers_get_the_instructions_too_and_the_model_ends_each_answer(plan, workload):
    made = plan(workload=workload)
    system, user = read_requests(made.legs[1].spec)[0]["messages"]
    assert (system["role"], len(system["content"].split()), user["role"]) == ("system", 1000, "user")
    assert made.generated_tokens is None


def test_only_the_tuned_script_gets_the_tuned_arguments_and_the_users_win(plan):
    legs = ["vllm", "vllm-tuned", "mine={system: vllm-tuned, vllm_kwargs: {max_num_seqs: 9}}"]
    assert [leg.spec.vllm_kwargs.get("max_num_seqs") for leg in plan(legs=legs).legs] == [None, 512, 9]
    assert "attention_backend" not in plan(legs=["vllm-tuned"], shape="tiny").legs[0].spec.vllm_kwargs


def test_long_tail_gives_each_row_its_own_length(plan):
    made = plan(workload="long-tail", prompts=300)
    assert max(lengths(made)) > 8 * sorted(lengths(made))[150]
    assert made.generated_tokens == sum(lengths(made))
    assert {leg.spec.sampling_column for leg in made.legs} == {"sampling"}


def test_random_weights_come_from_a_folder_that_keeps_its_path(plan):
    spec = plan().legs[0].spec
    config = json.loads(Path(spec.model, "config.json").read_text())
    assert (config["model_type"], config["vocab_size"]) == ("opt", 27)
    assert spec.vllm_kwargs == {"load_format": "dummy"}
    assert plan().legs[0].spec.model == spec.model
    assert plan(model="org/real").legs[0].spec.vllm_kwargs == {}


def test_a_legs_settings_win_and_product_settings_reach_no_peer(plan):
    product, mine, peer = plan(
        workload="shared-prefix",
        legs=["rayllm", "mine={num_workers: 3, vllm_kwargs: {seed: 2}}", "ray-data"],
        product_settings={"rows_per_shard": 7, "vllm_kwargs": {"seed": 1}},
        shared_settings={"num_workers": 2},
        batch_size=9,
    ).legs
    assert [leg.spec.num_workers for leg in (product, mine, peer)] == [2, 3, 2]
    assert [leg.spec.vllm_kwargs.get("seed") for leg in (product, mine, peer)] == [1, 2, None]
    assert {leg.spec.vllm_kwargs["gpu_memory_utilization"] for leg in (product, mine, peer)} == {0.3}
    assert (mine.spec.rows_per_shard, peer.batch_size) == (7, 9)


def test_dry_is_compared_with_the_same_run_without_it(plan):
    assert [leg.spec.sampling_params.uses_dry for leg in plan(workload="chat-dry").legs] == [True, False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workload": "longtail"}, "Did you mean 'long-tail'"),
        ({"shape": "tinny"}, "Did you mean 'tiny'"),
        ({"legs": ["raydata"]}, "Did you mean 'ray-data'"),
        ({"legs": ["../up={}"]}, "Cannot read the leg"),
        ({"legs": ["two={num_workers"]}, "Cannot read the leg"),
        ({"legs": ["two={num_worker: 2}"]}, "Leg two: .*Did you mean 'num_workers'"),
        ({"legs": ["vllm={gpus_per_worker: 0.5}"]}, "vllm has no setting"),
        ({"legs": ["kept={output_path: elsewhere}"]}, "sets output_path itself"),
        ({"legs": ["vllm", "vllm"]}, "Two legs have one name"),
        ({"legs": ["vllm"], "workload": "chat-dry"}, "no DRY"),
        ({"legs": ["ray-data"], "workload": "extract"}, "plain answers only"),
        ({"legs": ["sentence-transformers"]}, "only embeds"),
        ({"workload": "embed", "shape": "tiny"}, "real weights"),
        ({"workload": "classify", "max_tokens": 5}, "Remove --max-tokens"),
        ({"legs": ["endpoint"], "model": "served"}, "needs --endpoint"),
        ({"endpoint": "http://127.0.0.1:1/v1"}, "needs --model"),
    ],
)
def test_a_wrong_option_is_refused_before_any_leg_runs(plan, options, message):
    with pytest.raises(ConfigError, match=message):
        plan(**options)


def test_a_users_rows_without_a_prompt_are_left_out(plan, tmp_path):
    path = tmp_path / "mine.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in ["one", None, " ", "two", "three"]))
    assert contents(plan(input_path=str(path), input_column="text", prompts=2)) == ["one", "two"]
    with pytest.raises(InputError, match="There are: text"):
        plan(input_path=str(path), input_column="question")
    with pytest.raises(InputError, match="--input-column"):
        plan(input_path=str(path))


def test_a_users_conversations_stay_whole(plan, tmp_path):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    path = tmp_path / "mine.jsonl"
    path.write_text(json.dumps({"messages": messages}))
    made = plan(input_path=str(path), input_column="messages")
    assert read_requests(made.legs[0].spec)[0]["messages"] == messages


def test_sharegpt_questions_get_the_length_of_their_recorded_answers(plan, tmp_path):
    def conversation(*turns):
        return {"conversations": [{"from": who, "value": "ba " * words} for who, words in turns]}

    records = [
        conversation(("human", 5), ("gpt", 300), ("human", 9)),
        conversation(("human", 5)),
        conversation(("gpt", 5), ("human", 5)),
        conversation(("human", 1100), ("gpt", 5)),
        conversation(("human", 6), ("gpt", 7)),
    ]
    path = tmp_path / "sharegpt.json"
    path.write_text(json.dumps(records))
    made = plan(input_path=str(path))
    assert [len(text.split()) for text in contents(made)] == [5, 6]
    assert lengths(made) == [300, 7]
