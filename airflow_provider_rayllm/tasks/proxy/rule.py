"""Which rows the classifier may answer, so that ``agreement`` holds and no label vanishes."""

import io
import itertools
import math
from dataclasses import dataclass, fields, replace
from typing import NamedTuple, Self

import numpy as np

from airflow_provider_rayllm.tasks.proxy.classifier import (
    NO_LABEL,
    RARE_SHARE,
    Classifier,
    Guesses,
    are_rare,
)

FEWEST_TO_PROTECT = 8
"""A label with fewer sampled rows cannot be learnt, and guarding it would send every row to the model."""
_RISK, _MOST_LOST_OF_A_LABEL, _LEAST_USEFUL_SHARE, _FEWEST_TO_LEARN_FROM = 0.05, 0.1, 0.2, 100
_ROUNDING = 1e-4
"""Equal vectors round otherwise in a batch of another size, and must not all cross a limit that they set."""


class Labelled(NamedTuple):
    """A sample. A row on which the model failed has `NO_LABEL`."""

    keys: np.ndarray
    vectors: np.ndarray
    labels: np.ndarray


@dataclass(frozen=True)
class Rule:
    classifier: Classifier
    vetoes: np.ndarray
    """The classifier's, lowered for these rows."""
    threshold: np.ndarray
    sampled: np.ndarray
    """The keys of requests that the model has answered. Rows that repeat one get its answer."""

    def labels_for(self, keys: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        """`NO_LABEL` for the rows that go to the model."""
        guesses = self.classifier.guess(vectors)
        return np.where(self.takes(guesses) & ~np.isin(keys, self.sampled), guesses.labels, NO_LABEL)

    def takes(self, guesses: Guesses) -> np.ndarray:
        labels, is_vetoed = guesses.labels, guesses.probabilities >= self.vetoes
        is_vetoed[np.arange(len(labels)), labels] = are_rare(self.classifier.counts)[labels]
        return np.asarray(
            guesses.is_familiar & ~is_vetoed.any(axis=1) & (guesses.confidence > self.threshold)
        )

    def to_bytes(self) -> bytes:
        own = {"own_vetoes": self.vetoes, "threshold": self.threshold, "sampled": self.sampled}
        np.savez(file := io.BytesIO(), **vars(self.classifier), **own)  # type: ignore[arg-type]
        return file.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        arrays = np.load(io.BytesIO(data), allow_pickle=False)
        classifier = Classifier(*(arrays[field.name] for field in fields(Classifier)))
        return cls(classifier, arrays["own_vetoes"], arrays["threshold"], arrays["sampled"])


class Calibrated(NamedTuple):
    rule: Rule | None
    """``None`` if it would answer too few rows to be worth its mistakes."""
    is_taken: np.ndarray
    agrees: np.ndarray
    """Both for each checked row, had it not been checked."""
    counts: np.ndarray
    """The sampled rows of each label."""


def calibrate(
    training: Labelled, check: Labelled, label_count: int, agreement: float, earlier: Classifier | None = None
) -> Calibrated:
    """With an ``earlier`` classifier, ``training`` is empty."""
    is_usable = (training.labels != NO_LABEL) & training.vectors.any(axis=1)
    is_labelled, is_new = check.labels != NO_LABEL, ~np.isin(check.keys, training.keys)
    known = np.concatenate([training.labels[is_usable], check.labels[is_labelled & is_new]])
    counts = np.bincount(known, minlength=label_count)
    # Training takes a repeated request once, so only the check tells a label's share of the rows.
    checked = np.bincount(check.labels[is_labelled], minlength=label_count)
    useless = Calibrated(None, np.zeros_like(is_new), np.ones_like(is_new), counts)
    # A row without a label is no part of the promise, unless the proxy gives it one.
    allowed = allowed_misses(int(is_labelled.sum()), 1 - agreement)
    if allowed < 0 or not (earlier or is_usable.sum() >= _FEWEST_TO_LEARN_FROM):
        return useless
    if earlier and (_can_be_guarded(checked) & (earlier.counts < FEWEST_TO_PROTECT)).any():
        return useless  # the check alone has too few rows to guard a label that was never learnt
    classifier, unseen = (
        (earlier, earlier.guess(check.vectors[:0]))
        if earlier
        else Classifier.fit(training.vectors[is_usable], training.labels[is_usable], label_count)
    )
    guesses = classifier.guess(check.vectors)
    rule = Rule(classifier, classifier.vetoes, np.asarray(0.0), np.union1d(training.keys, check.keys))
    is_wrong = is_new & (guesses.labels != check.labels)
    misses = np.sort(guesses.confidence[is_wrong & rule.takes(guesses)])[::-1]
    if len(misses) > allowed:
        rule = replace(rule, threshold=np.asarray(misses[allowed] + _ROUNDING))
    # What follows only sends more rows to the model, so the check may serve again.
    vetoes = _vetoes(rule, unseen + guesses[is_labelled & is_new], known, checked, agreement)
    rule = replace(rule, vetoes=vetoes, classifier=earlier or replace(classifier, vetoes=vetoes))
    is_taken = is_new & rule.takes(guesses)
    if is_taken.sum() < max(_LEAST_USEFUL_SHARE * is_new.sum(), 1):
        return useless
    return Calibrated(rule, is_taken, ~(is_taken & is_wrong), counts)


def _vetoes(
    rule: Rule, guesses: Guesses, labels: np.ndarray, checked: np.ndarray, agreement: float
) -> np.ndarray:
    """Low enough that the proxy would give few of a label's sampled rows to other labels."""
    vetoes, is_lost = rule.vetoes.copy(), rule.takes(guesses) & (guesses.labels != labels)
    counts = np.bincount(labels, minlength=len(vetoes))
    is_strict = np.any([are_rare(one, 0.75) & _can_be_guarded(one) for one in (counts, checked)], axis=0)
    for label in np.flatnonzero(counts >= FEWEST_TO_PROTECT):
        count, hints = int(counts[label]), np.sort(guesses.probabilities[is_lost & (labels == label), label])
        share = _MOST_LOST_OF_A_LABEL
        if count > RARE_SHARE * len(labels):
            share = max(share, 2 * (1 - agreement))
        allowed = max(allowed_misses(count, share), 0) if is_strict[label] else int(share * count)
        if len(hints) > allowed:
            vetoes[label] = min(vetoes[label], hints[allowed] * (0.5 if is_strict[label] else 1 - _ROUNDING))
    return vetoes


def _can_be_guarded(counts: np.ndarray) -> np.ndarray:
    """Below 1%, a sample has too few rows to be confident of, and the attempt would cost most of the gain."""
    return np.asarray(counts >= 0.01 * counts.sum())


def allowed_misses(rows: int, share: float) -> int:
    """The most that a sample may show, for the true share to be below ``share`` with 95% confidence."""

    def chance(misses: int) -> float:
        ways = math.lgamma(rows + 1) - math.lgamma(misses + 1) - math.lgamma(rows - misses + 1)
        return math.exp(ways + misses * math.log(share) + (rows - misses) * math.log1p(-share))

    at_most = itertools.accumulate(map(chance, range(rows + 1)))
    return sum(1 for _ in itertools.takewhile(lambda total: total <= _RISK, at_most)) - 1
