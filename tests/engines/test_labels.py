"""Which forks of the labels' tree a model is asked at, and what follows from its answers."""

import asyncio
import functools
import math
import random
from types import SimpleNamespace

import numpy as np
import pytest

from airflow_provider_rayllm import SamplingParams
from airflow_provider_rayllm.client.bench.workloads import WORKLOADS
from airflow_provider_rayllm.engines.protocol import Request
from airflow_provider_rayllm.engines.vllm import classifier
from airflow_provider_rayllm.engines.vllm.internals.attention.packed_tree import PackedTree
from airflow_provider_rayllm.engines.vllm.labels import LabelTree

INTENTS = [*WORKLOADS["classify-77"].settings["labels"], "order", "order_price"]


def letters(label):
    return list(label.lower().encode())


class Model:
    """``next_letters`` gives the probabilities after a text. The prompt is one token."""

    def __init__(self, labels, next_letters, packs=False, encode=letters):
        self.tree, self.next_letters, self.requests = (
            LabelTree([tuple(encode(one)) for one in labels]),
            next_letters,
            [],
        )
        self._classifier = classifier.Classifier(self.tree, self._generate, 1000 if packs else 0)

    def classify(self):
        self.requests.clear()
        return asyncio.run(self._classifier.classify(Request(SamplingParams(), token_ids=[0])))

    def logprobs(self, path, wanted):
        return [math.log(self.next_letters(bytes(path).decode("latin-1"))[chr(one)]) for one in wanted]

    async def _generate(self, request, params, priority):
        self.requests.append((bytes(request.token_ids[1:]).decode("latin-1"), priority))
        if tree := PackedTree.carried_by(params):
            assert request.token_ids[1:] == tree.tokens
            rows = np.zeros((len(tree.forks), 256))
            for row, node, wanted in zip(rows, tree.forks, tree.wanted, strict=True):
                path = [token for at, token in enumerate(tree.tokens) if at <= node < tree.ends[at]]
                assert node == -1 or tree.depths[node] == len(path) - 1
                row[: len(wanted)] = self.logprobs(path, wanted)
            return SimpleNamespace(prompt_token_id_logprobs=rows, num_cached_tokens=0)
        assert len(params.wanted) <= 128
        found = self.logprobs(request.token_ids[1:], params.wanted)
        by_token = {
            token: SimpleNamespace(logprob=one) for token, one in zip(params.wanted, found, strict=True)
        }
        return SimpleNamespace(outputs=[SimpleNamespace(logprobs=[by_token])], num_cached_tokens=0)


@pytest.fixture(autouse=True)
def _without_vllm(monkeypatch):
    def params(wanted):
        return SimpleNamespace(wanted=wanted, prompt_logprob_token_ids=None)

    monkeypatch.setattr(classifier, "next_token_params", params)


def test_labels_whose_first_tokens_differ_take_one_request():
    model = Model(["yes", "no"], {"": {"y": 0.3, "n": 0.1}}.get)
    assert (model.classify().scores, len(model.requests)) == (pytest.approx([0.75, 0.25]), 1)


@pytest.mark.parametrize(
    ("packs", "asked"), [(False, [("", 0), ("ca", -1), ("car", -1)]), (True, [("car", 0)])]
)
def test_labels_that_start_alike_divide_their_share_where_they_part(packs, asked):
    after = {"": {"c": 0.4, "d": 0.1}, "ca": {"t": 0.1, "r": 0.3}, "car": {"d": 0.2}}
    model = Model(["cat", "dog", "car", "cards"], after.get, packs)
    assert model.classify().scores == pytest.approx([0.8 * 0.25, 0.2, 0.8 * 0.75 * 0.8, 0.8 * 0.75 * 0.2])
    assert model.requests == asked


def test_a_fork_that_cannot_matter_is_not_asked():
    model = Model(["cat", "car", "dog"], {"": {"c": 0.01, "d": 0.99}}.get)
    assert model.classify().scores == pytest.approx([0.005, 0.005, 0.99])


def test_a_small_fork_is_asked_if_it_may_hold_the_likeliest_label():
    singles = [chr(number) for number in range(100, 200)]
    after = {"": {"c": 0.015} | dict.fromkeys(singles, 0.985 / 100), "c": {"a": 0.99, "b": 0.01}}
    scores = (
        Model(["ca", "cb", *singles], after.get, encode=lambda text: text.encode("latin-1")).classify().scores
    )
    assert np.argmax(scores) == 0


def random_model(seed, sharpness):
    @functools.cache
    def next_letters(text):
        numbers = random.Random(f"{seed} {text}")
        weights = {letter: math.exp(numbers.gauss(0, sharpness)) for letter in "abcdefghijklmnopqrstuvwxyz_-"}
        return {letter: weight / sum(weights.values()) for letter, weight in weights.items()}

    return next_letters


@pytest.mark.slow
@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize("sharpness", [0.1, 1, 3, 10])
def test_the_label_is_that_of_the_whole_tree_and_each_probability_is_near(sharpness, packs):
    model = Model(INTENTS, None, packs)
    for seed in range(30):
        model.next_letters = random_model(seed, sharpness)
        exact, _ = model.tree.weigh({fork: model.logprobs(fork, on) for fork, on in model.tree.forks.items()})
        scores = model.classify().scores
        assert scores == pytest.approx(exact, abs=0.01)
        assert (np.argmax(scores), sum(scores)) == (np.argmax(exact), pytest.approx(1))


@pytest.mark.parametrize(("sharpness", "is_whole"), [(0.01, True), (30, False)])
def test_an_unsure_model_comes_to_get_the_whole_tree_at_once(sharpness, is_whole):
    model = Model([first + "_" * 5 + last for first in "abcd" for last in "xy"], None, packs=True)
    for seed in range(150):
        model.next_letters = random_model(seed, sharpness)
        model.classify()
    assert (model.requests[0][0] != "") == is_whole


def test_more_labels_than_vllm_takes_at_once_and_all_of_them_unlikely():
    after = {"": {chr(number): 1e-300 for number in range(200)}}
    model = Model([str(number) for number in range(200)], after.get, encode=lambda label: [int(label)])
    row = model.classify()
    assert (row.scores, row.label_share) == (
        pytest.approx([1 / 200] * 200),
        pytest.approx(2e-298, abs=0, rel=1e-6),
    )


@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize(("space", "digit"), [(0.9, 0.4), (1e-6, 0.4), (0.9, 1e-6)])
def test_labels_with_one_first_token_are_as_likely_as_that_and_their_fork(packs, space, digit):
    row = Model([" 1", " 2"], {"": {" ": space}, " ": {"1": digit, "2": digit}}.get, packs).classify()
    assert (row.scores, row.label_share) == (pytest.approx([0.5, 0.5]), pytest.approx(space * 2 * digit))
