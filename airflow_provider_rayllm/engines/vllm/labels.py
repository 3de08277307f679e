"""Each label's probability as the start of a generative model's answer, with no grammar."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from airflow_provider_rayllm.engines.protocol import Tokens as Tokens

Answers = Mapping[Tokens, Sequence[float]]
"""For each fork that was asked, the logprobs of its ways on."""

TOLERANCE = 0.01


class LabelTree:
    """The labels' tokens. The model is asked only where they part, which for most is at the first token.

    At each such fork its probabilities for the ways on are renormalised, as a grammar would have them. A
    label that ends at a fork, being the start of another, gets whatever does not go on to a longer one.
    The labels behind a fork that was not asked get equal parts of what reaches it.
    """

    def __init__(self, labels: Sequence[Tokens]) -> None:
        self._labels = dict.fromkeys(labels)
        ways: dict[Tokens, set[int]] = defaultdict(set)
        for tokens in labels:
            for at, token in enumerate(tokens):
                ways[tokens[:at]].add(token)
        parting = [path for path, on in ways.items() if len(on) > 1 or path in self._labels]
        self.forks = {path: sorted(ways[path]) for path in [(), *parting]}
        """The tokens that can follow each. The start is one even if all labels share their first token."""
        self.first_forks = tuple(dict.fromkeys([(), min(parting)]))
        """Those on the way to every label."""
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

    def share(self, answers: Answers) -> float:
        """How likely the model is at most to write any of the labels."""
        open_forks = (fork for fork in self.first_forks if fork not in self._labels)
        return math.prod(sum(map(math.exp, answers[fork])) for fork in open_forks)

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
