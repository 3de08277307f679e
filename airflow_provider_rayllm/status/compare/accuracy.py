"""Whether one run gets more rows right than another, beyond chance."""

import math
from statistics import NormalDist

import numpy as np
from pydantic import BaseModel

SIGNIFICANCE = 0.05


class Accuracy(BaseModel):
    labels: str
    rows: int
    """Those that both sides have, and that have a label."""
    a: float
    b: float
    only_a_right: int
    only_b_right: int
    interval: tuple[float, float]
    """For B's accuracy less A's, with 95% confidence."""
    p_value: float
    is_significant: bool


def accuracy_of(labels: str, is_a_right: np.ndarray, is_b_right: np.ndarray) -> Accuracy:
    rows = len(is_a_right)
    lost, won = int((is_a_right & ~is_b_right).sum()), int((is_b_right & ~is_a_right).sum())
    p_value = mcnemar(lost, won)
    return Accuracy(
        labels=labels,
        rows=rows,
        a=is_a_right.mean(),
        b=is_b_right.mean(),
        only_a_right=lost,
        only_b_right=won,
        interval=_interval(lost, won, rows),
        p_value=p_value,
        is_significant=p_value < SIGNIFICANCE,
    )


def mcnemar(lost: int, won: int) -> float:
    """The exact test, two-sided. Both runs answer the same rows, so only those that one gets right count."""
    rows = lost + won
    of_any_order = math.lgamma(rows + 1) - rows * math.log(2)
    chances = (
        math.exp(of_any_order - math.lgamma(few + 1) - math.lgamma(rows - few + 1))
        for few in range(min(lost, won) + 1)
    )
    return min(2 * math.fsum(chances), 1)


def _interval(lost: int, won: int, rows: int) -> tuple[float, float]:
    """Bonett and Price's: Wald's after one more row each way, which keeps it honest on few rows."""
    worse, better = (lost + 1) / (rows + 2), (won + 1) / (rows + 2)
    gain = NormalDist(better - worse, math.sqrt((better + worse - (better - worse) ** 2) / (rows + 2)))
    return max(gain.inv_cdf(SIGNIFICANCE / 2), -1), min(gain.inv_cdf(1 - SIGNIFICANCE / 2), 1)
