"""Multinomial logistic regression on embeddings. It is written out, since a cluster has only NumPy."""

from dataclasses import dataclass
from typing import Self

import numpy as np

NO_LABEL = -1
RARE_SHARE = 0.05
_FOLDS, _STEPS, _FIRST_STEP_SIZE, _PENALTY = 4, 80, 0.5, 0.03
_HINT_OF_A_RARE_LABEL = 0.1
_LEAST_ALIKE_SHARE = 0.02


@dataclass(frozen=True)
class Guesses:
    """One for each of some rows."""

    probabilities: np.ndarray
    is_familiar: np.ndarray

    @property
    def labels(self) -> np.ndarray:
        return np.asarray(self.probabilities.argmax(axis=1))

    @property
    def confidence(self) -> np.ndarray:
        second, best = np.partition(self.probabilities, -2, axis=1)[:, -2:].T
        return np.asarray(best - second)

    def __getitem__(self, rows: np.ndarray) -> "Guesses":
        return Guesses(self.probabilities[rows], self.is_familiar[rows])

    def __add__(self, other: "Guesses") -> "Guesses":
        return Guesses(
            np.concatenate([self.probabilities, other.probabilities]),
            np.concatenate([self.is_familiar, other.is_familiar]),
        )


@dataclass(frozen=True)
class Classifier:
    """Labels are numbers. A vector of zeros stands for a row that has none."""

    weights: np.ndarray
    """With the bias as its last row."""
    centres: np.ndarray
    least_likeness: np.ndarray
    """To its label's centre. A row with less may have a label that the sample has missed."""
    counts: np.ndarray
    """Of each label in training."""
    vetoes: np.ndarray
    """For each label, the probability from which the proxy gives a row no other."""

    @classmethod
    def fit(cls, vectors: np.ndarray, labels: np.ndarray, label_count: int) -> tuple[Self, Guesses]:
        """With a guess for each row, by the folds that have not seen it. The classifier is their mean."""
        counts, folds = np.bincount(labels, minlength=label_count), np.empty(len(labels), int)
        folds[np.argsort(labels, kind="stable")] = np.arange(len(labels)) % _FOLDS
        fitted = [_fit(vectors[folds != at], labels[folds != at], label_count) for at in range(_FOLDS)]
        unseen = np.empty((len(labels), label_count), np.float32)
        for at, weights in enumerate(fitted):
            unseen[folds == at] = _probabilities(weights, vectors[folds == at])
        sums = np.eye(label_count, dtype=np.float32)[labels].T @ vectors
        likeness = np.einsum("ij,ij->i", vectors, unit(sums[labels] - vectors))  # without the row itself
        least = np.asarray(np.quantile(likeness, _LEAST_ALIKE_SHARE) - 1e-4)
        vetoes = np.where(are_rare(counts), _HINT_OF_A_RARE_LABEL, np.inf)
        whole = cls(np.mean(fitted, axis=0), unit(sums), least, counts, vetoes)
        return whole, Guesses(unseen, likeness >= least)

    def guess(self, vectors: np.ndarray) -> Guesses:
        probabilities = _probabilities(self.weights, vectors)
        likeness = np.einsum("ij,ij->i", vectors, self.centres[probabilities.argmax(axis=1)])
        return Guesses(probabilities, (likeness >= self.least_likeness) & vectors.any(axis=1))


def are_rare(counts: np.ndarray, of_an_even_share: float = 0.5) -> np.ndarray:
    """Beside the others: among fifty labels, a share of 2% is the usual one."""
    even = 1 / max(int(np.count_nonzero(counts)), 1)
    return np.asarray(counts < counts.sum() * min(RARE_SHARE, of_an_even_share * even))


def unit(vectors: np.ndarray) -> np.ndarray:
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12))


def _probabilities(weights: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    scores = vectors @ weights[:-1] + weights[-1]
    odds = np.exp(np.maximum(scores - scores.max(axis=1, keepdims=True), -40))  # tinier floats are slow
    return np.asarray(odds / odds.sum(axis=1, keepdims=True))


def _fit(vectors: np.ndarray, labels: np.ndarray, label_count: int) -> np.ndarray:
    """By Adam over all rows at once. Each label weighs the same, unless it has only a few rows."""
    mean = vectors.mean(axis=0)
    spread = max(float(np.sqrt(vectors.var(axis=0).sum())), 1e-3)  # some models' vectors all lie close
    rows, wanted = (vectors - mean) / spread, np.eye(label_count, dtype=np.float32)[labels]
    shares = (1 / np.maximum(np.bincount(labels)[labels], 5)).astype(np.float32)[:, None]
    shares /= shares.sum()
    weights, momentum, scale = np.zeros((3, rows.shape[1] + 1, label_count), np.float32)
    for step in range(1, _STEPS + 1):
        errors = (_probabilities(weights, rows) - wanted) * shares
        slope = np.vstack([rows.T @ errors + _PENALTY / len(rows) * weights[:-1], errors.sum(axis=0)])
        momentum += 0.1 * (slope - momentum)
        scale += 0.01 * (slope**2 - scale)
        size = _FIRST_STEP_SIZE * (1 - (step - 1) / _STEPS) * (1 - 0.99**step) ** 0.5 / (1 - 0.9**step)
        weights -= size * momentum / (np.sqrt(scale) + 1e-9)
    return np.vstack([weights[:-1] / spread, weights[-1] - mean @ weights[:-1] / spread])
