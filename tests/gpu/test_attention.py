"""Our attention inside vLLM, with real weights, against transformers in float32."""

import csv
import gzip
import random
import statistics

import pytest

from airflow_provider_rayllm import ChatConfig
from airflow_provider_rayllm.client.bench.workloads import WORKLOADS
from airflow_provider_rayllm.engines.vllm import classifier
from airflow_provider_rayllm.engines.vllm.labels import LabelTree
from tests.support.engines import TEXT_MODEL, needs_a_gpu, shared_engine

pytestmark = [pytest.mark.slow, needs_a_gpu]


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    # Steps so small that they often end within a tree.
    arguments = {"max_num_seqs": 512, "max_num_batched_tokens": 1024, "max_model_len": 2048}
    with shared_engine(tmp_path_factory, model=TEXT_MODEL, vllm_kwargs=arguments) as engine:
        yield engine


@pytest.fixture(scope="module")
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(TEXT_MODEL)


@pytest.fixture(scope="module")
def logprobs_after():
    """For a prompt and some endings: the logprobs after the prompt and after each token of each ending."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(TEXT_MODEL, dtype="float32").eval().cuda()

    @torch.no_grad()
    def compute(prompt, endings):
        longest = max(map(len, endings))
        ids = torch.tensor([[*prompt, *one, *[0] * (longest - len(one))] for one in endings], device="cuda")
        return model(ids, logits_to_keep=longest + 1).logits.log_softmax(-1).cpu()

    return compute


def prompt_of(llm, system_prompt, text):
    return llm.chat_token_ids(
        [{"role": "system", "content": system_prompt}, {"role": "user", "content": text}]
    )


@pytest.mark.parametrize("system_prompt", ["Be brief.", "Work it out, and check each step. " * 110], ids=len)
def test_a_large_batch_decodes_as_transformers_does(llm, logprobs_after, system_prompt):
    numbers = random.Random(0)
    # Answers of different lengths make new prompts join a running batch.
    rows = [
        {
            "q": f"Ann has {n} pens and buys {numbers.randrange(999)}. How many now?",
            "own": {"max_tokens": 20 + n % 30},
        }
        for n in range(1500)
    ]
    sampling = {"temperature": 0, "logprobs": 0, "ignore_eos": True}
    output = llm.answer(
        rows, prompt_config=ChatConfig(system_prompt), sampling_params=sampling, sampling_column="own"
    )
    assert llm.summary.accelerations["decode_attention"] == "on"
    gaps = []
    for row in output[::25]:
        chosen = [position[0] for position in row["response_logprobs"]]
        (expected,) = logprobs_after(
            prompt_of(llm, system_prompt, row["q"]), [[one["token_id"] for one in chosen]]
        )
        gaps += [
            abs(one["logprob"] - at[one["token_id"]].item())
            for one, at in zip(chosen, expected, strict=False)
        ]
    print(f"The logprobs differ by {statistics.mean(gaps):.4f} on average, and by {max(gaps):.4f} at most.")
    assert (statistics.mean(gaps) < 0.005, max(gaps) < 0.1) == (True, True)


@pytest.fixture(params=["made up", "Banking77"])
def intents(request):
    """Texts, and 77 labels."""
    if request.param == "made up":
        labels = WORKLOADS["classify-77"].settings["labels"]
        return [f"Hello, {label.replace('_', ' ')}. Please help." for label in labels], labels
    with gzip.open(request.getfixturevalue("shared_data") / "banking77/banking77.csv.gz", "rt") as file:
        rows = list(csv.DictReader(file))
    return [row["text"] for row in rows[:60]], sorted({row["label"] for row in rows})


@pytest.mark.parametrize("way", ["fork by fork", "first fork, then a tree", "whole tree"])
def test_many_labels_get_the_probabilities_of_the_whole_tree(
    llm, logprobs_after, tokenizer, intents, way, mocker
):
    texts, labels = intents
    system_prompt = f"Answer with one of these intents, and nothing else: {', '.join(labels)}"
    tree = LabelTree([tuple(tokenizer.encode(label)) for label in labels])
    asker = classifier.Classifier(tree, llm._engine._generate, 0 if way == "fork by fork" else 2047)
    asker._follow_up_tokens = 1e9 if way == "whole tree" else -1e9
    requests = mocker.spy(asker, "_generate")
    mocker.patch.object(llm._engine, "_classifier", return_value=asker)

    rows = llm.answer(texts, task="classify", labels=labels, prompt_config=ChatConfig(system_prompt))

    gaps, same = [], 0
    for row in rows:
        found = logprobs_after(prompt_of(llm, system_prompt, row["q"]), list(tree.forks))
        forks = zip(tree.forks.items(), found, strict=True)
        exact, _ = tree.weigh({fork: after[len(fork), ways].tolist() for (fork, ways), after in forks})
        ours = row["response_probabilities"].values()
        gaps.append(max(abs(one - other) for one, other in zip(ours, exact, strict=True)))
        same += row["response"] == labels[exact.index(max(exact))]
        assert exact[labels.index(row["response"])] > max(exact) - 0.005, "only rounding may change the label"
    print(
        f"{way}: {requests.call_count / len(rows):.1f} requests a row, {same} of {len(rows)} labels equal,",
        end=" ",
    )
    print(f"and no probability is off by more than {max(gaps):.4f}.")
    assert max(gaps) < 0.0125, "0.01, and the rounding of 16 bits"
