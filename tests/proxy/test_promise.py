"""The proxy's promises, over many seeded draws of made-up vectors."""

import numpy as np
import pytest

from airflow_provider_rayllm.tasks.proxy.classifier import NO_LABEL, unit
from airflow_provider_rayllm.tasks.proxy.rule import Labelled, allowed_misses, calibrate
from airflow_provider_rayllm.tasks.proxy.samples import Samples, candidates

ROWS = 30_000


def world(shares, noise, seed=0):
    """Vectors and the model's labels, sorted by label."""
    labels = np.repeat(np.arange(len(shares)), np.round(np.array(shares) * ROWS).astype(int))
    blur = np.random.default_rng(seed).normal(0, noise, (len(labels), 8))
    return unit(np.eye(8)[labels] + blur).astype(np.float32), labels


def output_of(vectors, labels, seed, texts=None, earlier=None):
    """Each row's label as a job would leave it, and the rule. Rows with one of ``texts`` are equal."""
    rows, label_count = np.arange(len(labels)), max(labels.max() + 1, 2)
    keys = np.random.default_rng(seed).integers(2**64, size=len(rows), dtype=np.uint64)
    if texts is not None:
        keys, vectors, labels = keys[texts], vectors[texts], labels[texts]
    samples = Samples(0.95)
    for shard in np.array_split(rows, 3):
        samples.add(candidates(0, "a.csv", shard, shard, keys[shard], np.ones(len(shard), bool)))
    drawn = (samples.to_train["row"][: 0 if earlier else None], samples.to_check["row"])
    training, check = (Labelled(keys[at], vectors[at], labels[at]) for at in drawn)
    rule = calibrate(training, check, label_count, 0.95, earlier).rule
    given = rule.labels_for(keys, vectors) if rule else np.full(len(rows), NO_LABEL)
    return np.where(given == NO_LABEL, labels, given), labels, given != NO_LABEL, rule


def test_the_allowed_misses_are_the_binomials():
    assert [allowed_misses(rows, 0.05) for rows in (0, 58, 59, 1000)] == [-1, -1, 0, 38]


def plain():
    return *world([0.25] * 4, 0.4), None


def with_a_text_that_fills_a_tenth_and_fools_the_proxy():
    vectors, labels = world([0.25] * 4, 0.4)
    vectors[0] = np.eye(8)[1]
    return vectors, labels, np.where(np.arange(ROWS) < ROWS // 10, 0, np.arange(ROWS))


def with_rows_that_the_model_fails_on():
    vectors, labels = world([0.25] * 4, 0.4)
    is_unclear = np.ptp(np.sort(vectors[:, :4])[:, -2:], axis=1) < 0.15
    return vectors, np.where(is_unclear | (np.arange(ROWS) % 100 == 0), NO_LABEL, labels), None


@pytest.mark.slow
@pytest.mark.parametrize("trains_each_time", [False, pytest.param(True, marks=pytest.mark.extended)])
@pytest.mark.parametrize(
    "make", [plain, with_a_text_that_fills_a_tenth_and_fools_the_proxy, with_rows_that_the_model_fails_on]
)
def test_the_agreement_holds_in_95_of_100_draws_from_sorted_input(make, trains_each_time):
    vectors, labels, texts = make()
    earlier = None if trains_each_time else output_of(*plain()[:2], seed=999)[3].classifier
    draws, misses, shares = 300 if trains_each_time else 70, 0, []
    for seed in range(draws):
        output, own, is_by_proxy, _ = output_of(vectors, labels, seed, texts, earlier)
        misses += (output == own)[output != NO_LABEL].mean() < 0.95
        shares.append(is_by_proxy.mean())
    print(f"{misses} of {draws} draws missed, and the proxy answered {np.mean(shares):.0%}")
    assert misses <= 0.05 * draws + 2 * (0.05 * 0.95 * draws) ** 0.5  # the draws are a sample too
    assert np.mean(shares) > 0.3 or (earlier and texts is not None)  # which has not seen that text


@pytest.mark.slow
@pytest.mark.parametrize("shares", [[0.5, 0.5], [0.9, 0.1], [0.98, 0.02], [0.125] * 8])
def test_a_model_that_cannot_be_imitated_answers_every_row(shares):
    vectors, labels = world(shares, 0.3)
    for seed in range(2):
        assert output_of(vectors, np.random.default_rng(seed).permutation(labels), seed)[3] is None


@pytest.mark.slow
@pytest.mark.parametrize("draws", [3, pytest.param(100, marks=pytest.mark.extended)])
@pytest.mark.parametrize(("shares", "noise"), [([0.02, 0.98], 0.3), ([0.02, 0.38, 0.3, 0.3], 0.4)])
def test_nine_tenths_of_a_label_with_two_percent_of_the_rows_are_found(shares, noise, draws):
    vectors, labels = world(shares, noise)
    outputs = [output_of(vectors, labels, seed) for seed in range(draws)]
    found, share = (
        [(one[0][labels == 0] == 0).mean() for one in outputs],
        np.mean([one[2] for one in outputs]),
    )
    print(
        f"found at least {min(found):.1%}, {np.mean(found):.1%} in the mean; the proxy answered {share:.0%}"
    )
    assert min(found) >= 0.9
    assert share > 0.3


def with_a_rare_label_close_to_another():
    vectors, labels = world([0.02, 0.38, 0.3, 0.3], 0.3)
    vectors[labels == 0] = unit(vectors[labels == 0] + 0.4 * (np.eye(8)[1] - 0.3 * np.eye(8)[0]))
    return vectors, labels


def misses_of_the_rare_label(draws, **how):
    outputs = (output_of(*with_a_rare_label_close_to_another(), seed, **how) for seed in range(draws))
    return sum((output[own == 0] == 0).mean() < 0.9 for output, own, _, _ in outputs)


@pytest.mark.slow
@pytest.mark.extended
def test_a_rare_label_is_found_when_its_rows_repeat_a_few_texts():
    rows = np.arange(ROWS)
    assert misses_of_the_rare_label(60, texts=np.where(rows < 600, rows % 60, rows)) <= 3


@pytest.mark.slow
def test_a_rare_label_that_an_earlier_training_lacks_is_found():
    earlier = output_of(*world([0, 0.4, 0.3, 0.3], 0.3), seed=99)[3].classifier
    assert misses_of_the_rare_label(30, earlier=earlier) == 0


def test_rows_that_tie_with_the_threshold_stay_below_it_however_they_are_rounded():
    """As do texts that differ only after the embedding model's context has ended."""
    vectors, labels = world([0.25] * 4, 0.1)
    is_tied = (labels < 2) & (np.arange(ROWS) % 4 == 0)
    vectors[is_tied] = unit(np.eye(8)[0] + np.eye(8)[1])
    rule = output_of(vectors, labels, seed=0)[3]
    rounded = vectors[is_tied] + np.random.default_rng(0).normal(0, 1e-7, (is_tied.sum(), 8))
    assert (rule.classifier.guess(rounded).confidence <= rule.threshold).all()


def test_rows_unlike_any_in_the_samples_go_to_the_model():
    rule = output_of(*world([0.5, 0.5], 0.15), seed=0)[3]
    vectors, labels = world([0.45, 0.45, 0.1], 0.15, seed=1)
    is_taken = rule.labels_for(np.zeros(ROWS, np.uint64), vectors) != NO_LABEL
    assert is_taken[labels == 2].mean() < 0.01
    assert is_taken[labels < 2].mean() > 0.95
