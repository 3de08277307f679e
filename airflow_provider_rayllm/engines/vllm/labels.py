"""Each label's probability as the start of a generative model's answer, with no grammar."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from airflow_provider_rayllm.errors import ConfigError

Tokens = tuple[int, ...]
Answers = Mapping[Tokens, Sequence[float]]
"""For each fork that was asked, the logprobs of its ways on."""

TOLERANCE = 0.01


class LabelTree:
    """The labels' tokens. The model is asked only where they part, which for most is at the first token.

    At each such fork its probabilities for the ways on are renormalised, as a grammar would have them. A
    label that ends at a fork, being the start of another, gets whatever does not go on to a longer one.
    The labels behind a fork that was not asked get equal parts of what reaches it.
    """

    def __init__(self, labels: Sequence[str], encode: Callable[[str], Sequence[int]]) -> None:
        self._labels: dict[Tokens, str] = {}
        ways: dict[Tokens, set[int]] = defaultdict(set)
        for label in labels:
            tokens = tuple(encode(label))
            if not tokens or tokens in self._labels:
                other = self._labels.get(tokens, "")
                raise ConfigError(f"The model's tokenizer cannot tell {label!r} from {other!r}. Reword it.")
            self._labels[tokens] = label
            for at, token in enumerate(tokens):
                ways[tokens[:at]].add(token)
        self.forks = {path: sorted(on) for path, on in ways.items() if len(on) > 1 or path in self._labels}
        """The tokens that can follow each."""
        self.first_fork = min(self.forks)
        self._routes = [
            [
                (tokens[:at], self._way(tokens, at))
                for at in range(len(tokens) + 1)
                if tokens[:at] in self.forks
            ]
            for tokens in self._labels
        ]
        self._labels_behind = Counter(fork for route in self._routes for fork, _ in route)

    def _way(self, tokens: Tokens, at: int) -> int:
        """To end there is the last way."""
        return self.forks[tokens[:at]].index(tokens[at]) if at < len(tokens) else -1

    def weigh(self, answers: Answers) -> tuple[list[float], list[Tokens]]:
        """Each label's probability, and the forks to ask next.

        Once there are none, each is within `TOLERANCE` of the exact one, and the likeliest is the same.
        """
        shares = {fork: _shares(found, fork in self._labels) for fork, found in answers.items()}
        probabilities, best, unasked = [], 0.0, dict[Tokens, float]()
        for route in self._routes:
            probability = 1.0
            for fork, way in route:
                if fork not in shares:
                    unasked[fork] = probability
                    probability /= self._labels_behind[fork]
                    break
                probability *= shares[fork][way]
            else:
                best = max(best, probability)
            probabilities.append(probability)
        # At worst, one label has all that reaches a fork.
        inexact = [
            fork for fork, all_ in unasked.items() if all_ - all_ / self._labels_behind[fork] > TOLERANCE
        ]
        return probabilities, inexact or [fork for fork, all_ in unasked.items() if all_ > best]

    def with_those_behind(self, forks: Sequence[Tokens]) -> tuple[Tokens, ...]:
        asked = set(forks)
        return tuple(one for one in self.forks if any(one[:at] in asked for at in range(len(one) + 1)))


def nodes_of(forks: Iterable[Tokens]) -> set[Tokens]:
    """What a model must read to answer at these."""
    return {path[:length] for path in forks for length in range(1, len(path) + 1)}


def _shares(logprobs: Sequence[float], may_end: bool) -> list[float]:
    top = 0 if may_end else max(logprobs)
    weights = [math.exp(value - top) for value in logprobs]
    if may_end:
        weights.append(max(0.0, 1 - sum(weights)))
    total = sum(weights)
    return [weight / total for weight in weights]
