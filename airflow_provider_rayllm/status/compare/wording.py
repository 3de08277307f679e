"""What the terminal and the page both say of a comparison."""

import json
from collections.abc import Callable
from typing import Any

from airflow_provider_rayllm.status.compare.accuracy import Accuracy
from airflow_provider_rayllm.status.compare.result import Comparison, Side
from airflow_provider_rayllm.status.report.formats import clipped, cost, counted, number


def share(value: float) -> str:
    """Never 100% while a row is missing."""
    return "99.9%" if 0.999 < value < 1 else f"{value:.1%}"


def headline(result: Comparison) -> str:
    if result.agreement is None:
        return "No rows could be compared"
    rows = counted(result.rows_compared, "row")
    return f"{result.rows_changed:,} of {rows} changed, so {share(result.agreement)} agree"


def matching(result: Comparison) -> str:
    text = f"Rows are matched by {', '.join(result.matched_by) or 'their requests'}."
    if result.only_in_a or result.only_in_b:
        text += f" Only in A: {result.only_in_a:,}. Only in B: {result.only_in_b:,}."
    if result.tolerance:
        text += f" Numbers and vectors count as equal within {100 * result.tolerance:g}% of their size."
    return text


def verdict(accuracy: Accuracy) -> str:
    gain, (low, high) = 100 * (accuracy.b - accuracy.a), (100 * end for end in accuracy.interval)
    chance = "p < 0.0001" if accuracy.p_value < 1e-4 else f"p = {accuracy.p_value:.2g}"
    if accuracy.is_significant:
        finding = f"B is {'better' if gain > 0 else 'worse'}, by more than chance"
    else:
        finding = "The difference may be chance" if gain else "There is no difference"
    return (
        f"{finding}: {gain:+.1f} points ({chance}; 95% interval {low:+.1f} to {high:+.1f}). Of "
        f"{counted(accuracy.rows, 'labelled row')}, {accuracy.only_a_right:,} are right only in A, and "
        f"{accuracy.only_b_right:,} only in B."
    )


def figures(result: Comparison) -> list[list[str]]:
    """A name, A's figure and B's."""

    def line(name: str, field: str, show: Callable[[Any], str] = number) -> list[list[str]]:
        values = [getattr(side, field) for side in sides]
        is_known = any(value is not None for value in values)
        return [[name, *("-" if value is None else show(value) for value in values)]] * is_known

    sides: tuple[Side, Side] = result.a, result.b
    lines = line("Rows", "rows") + line("Rows with an error", "rows_failed")
    if found := result.accuracy:
        lines.append([f"Accuracy against {found.labels}", share(found.a), share(found.b)])
    lines += line("Prompt tokens", "prompt_tokens") + line("Generated tokens", "generated_tokens")
    if result.only_in_a or result.only_in_b:
        lines += line("Prompt tokens of the compared rows", "compared_prompt_tokens")
        lines += line("Generated tokens of the compared rows", "compared_generated_tokens")
    lines += line("Price of the compared rows' tokens", "compared_cost", _cost)
    return (
        lines + line("GPU-hours of all attempts", "gpu_hours") + line("Cost of all attempts", "cost", _cost)
    )


def setting(value: Any) -> str:
    if value is None:
        return "(the default)"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _cost(amount: float) -> str:
    return cost(amount) if amount else "0"


def from_the_difference(a: str, b: str, most: int) -> tuple[str, str]:
    """Two long texts may differ only past what is shown of them."""
    same = next(
        (at for at, pair in enumerate(zip(a, b, strict=False)) if len({*pair}) > 1), min(len(a), len(b))
    )
    start = same - most // 4 if same > most * 3 // 4 and max(len(a), len(b)) > most else 0
    cut_a, cut_b = ("…" * bool(start) + clipped(text[start:], most) for text in (a, b))
    return cut_a, cut_b
