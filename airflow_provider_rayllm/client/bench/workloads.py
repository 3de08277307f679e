"""The named workloads: seeded prompts of random words, and what is asked for each."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any

_QUESTIONS_PER_DOCUMENT = 6
_LABELS = ["bill", "ship", "product", "other"]
# With SmolLM2's tokenizer these 77 form a tree like that of Banking77's labels: 17 forks, the first of 44
# ways, with 48 tokens on the paths to them.
_STEMS = {
    "box_not_here_after_": 2,
    "order_": 7,
    "order_price_": 3,
    "gift_voucher_": 2,
    "returned_": 3,
    "size_": 3,
    "find_": 2,
    "finding_": 2,
    "late_or_lost_": 2,
    "open_": 4,
    "pick-up_": 1,
    "pick_up_": 3,
    "pick_up_by_": 3,
    "store_": 4,
    "check_": 3,
    "wrong_": 2,
}
_ENDINGS = ["not_working", "fee_charged", "limit", "came_late", "went_wrong", "question", "is_missing"]
_SUBJECTS = """
    account address age app bag bank brand call cash color coupon date door email fee help home law list mail
    name news phone photo plan point review sale tax team time
""".split()  # noqa: SIM905
_INTENTS = [
    *(stem + ending for stem, endings in _STEMS.items() for ending in _ENDINGS[:endings]),
    *(f"{subject}_is_not_working" for subject in _SUBJECTS),
]
# Every field is bounded, since random weights would never end a free text.
_TICKET = {
    "topic": {"enum": _LABELS},
    "mood": {"enum": ["calm", "annoyed", "angry"]},
    "order": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{6}$"},
    "items": {"type": "integer", "minimum": 1, "maximum": 99},
    "wants_refund": {"type": "boolean"},
}
_SCHEMA = {"type": "object", "properties": _TICKET, "required": list(_TICKET), "additionalProperties": False}
_QUESTIONS = {
    "topic": ("Which topic?", _LABELS),
    "mood": ("Which mood?", ["calm", "sad", "angry"]),
    "urgent": ("Is it urgent?", ["yes", "no"]),
    "refund": ("Does it ask for a refund?", ["yes", "no"]),
    "language": ("Which language?", ["English", "French", "German"]),
}
_SMALL_BLOCKS = {"block_size": 16}
_BARE_LEGS = ("rayllm", "vllm", "vllm-tuned")


@dataclass(frozen=True)
class Prompt:
    content: str | list[dict[str, str]]
    """One user message, or a conversation."""
    max_tokens: int | None = None
    """By default, the workload's."""


@dataclass(frozen=True)
class Workload:
    shape: str | None
    rows: int
    max_tokens: int
    """0 for a task that does not sample."""
    make_prompts: Callable[[Random, list[str], int], list[Prompt]]
    model: str | None = None
    """Real weights, for a workload with no shape."""
    instruction_words: int = 0
    """The length of the system prompt."""
    files: int = 1
    settings: dict[str, Any] = field(default_factory=dict)
    sampling_params: dict[str, Any] = field(default_factory=dict)
    vllm_kwargs: dict[str, Any] = field(default_factory=dict)
    tuned_kwargs: dict[str, Any] = field(default_factory=dict)
    """The best arguments found for bare vLLM on this workload's own shape."""
    legs: tuple[str, ...] = (*_BARE_LEGS, "ray-data", "ray-data-tuned")


def random_text(random: Random, words: list[str], length: int) -> str:
    return " ".join(random.choices(words, k=length))


def _log_normal(random: Random, mu: float, sigma: float, least: int, most: int) -> int:
    return min(max(round(random.lognormvariate(mu, sigma)), least), most)


def _chat(random: Random, words: list[str], rows: int) -> list[Prompt]:
    return [Prompt(random_text(random, words, _log_normal(random, 4.8, 0.8, 8, 1500))) for _ in range(rows)]


def _short_rows(median_words: int) -> Callable[[Random, list[str], int], list[Prompt]]:
    def make(random: Random, words: list[str], rows: int) -> list[Prompt]:
        lengths = [_log_normal(random, math.log(median_words), 0.5, 4, 200) for _ in range(rows)]
        return [Prompt(random_text(random, words, length)) for length in lengths]

    return make


def _long_tail(random: Random, words: list[str], rows: int) -> list[Prompt]:
    prompts = _chat(random, words, rows)
    return [Prompt(prompt.content, _log_normal(random, 4.8, 1.0, 1, 2000)) for prompt in prompts]


def _shared_prefix(random: Random, words: list[str], rows: int) -> list[Prompt]:
    prompts = []
    for row in range(rows):
        if row % _QUESTIONS_PER_DOCUMENT == 0:
            document = random_text(random, words, 2000)
        prompts.append(Prompt(f"{document}\n\n{random_text(random, words, 20)}"))
    random.shuffle(prompts)
    return prompts


def _texts(random: Random, words: list[str], rows: int) -> list[Prompt]:
    return [Prompt(random_text(random, words, 500)) for _ in range(rows)]


_CHAT = Workload(
    "opt-1.3b", 10_000, 100, _chat, tuned_kwargs={"max_num_seqs": 512, "attention_backend": "TRITON_ATTN"}
)
_SHARED_PREFIX = Workload(
    "llama-3.1-8b",
    rows=400 * _QUESTIONS_PER_DOCUMENT,
    max_tokens=16,
    make_prompts=_shared_prefix,
    vllm_kwargs={"gpu_memory_utilization": 0.3},
    tuned_kwargs=_SMALL_BLOCKS,
)
_TICKETS = Workload(
    "llama-3.1-8b",
    10_000,
    0,
    _short_rows(65),
    instruction_words=1000,
    legs=_BARE_LEGS,
    tuned_kwargs=_SMALL_BLOCKS,
)

WORKLOADS = {
    "chat": _CHAT,
    "chat-dry": replace(
        _CHAT,
        sampling_params={"dry_multiplier": 0.8},
        legs=("rayllm", "without-dry={sampling_params: {dry_multiplier: 0}}"),
    ),
    "shared-prefix": _SHARED_PREFIX,
    "shared-prefix-spread": replace(_SHARED_PREFIX, files=8, legs=("rayllm", "vllm-sorted", "vllm-tuned")),
    "long-tail": Workload(
        "llama-3.1-8b", rows=3000, max_tokens=2000, make_prompts=_long_tail, tuned_kwargs=_SMALL_BLOCKS
    ),
    "classify": replace(_TICKETS, settings={"task": "classify", "labels": _LABELS}),
    "classify-77": replace(
        _TICKETS, settings={"task": "classify", "labels": _INTENTS}, legs=("rayllm", "vllm-tuned")
    ),
    "questions": Workload(
        "llama-3.1-8b",
        rows=3000,
        max_tokens=0,
        make_prompts=_texts,
        settings={
            "task": "classify",
            "output_columns": {
                name: {"template": f"{{input}}\n\n{question}", "labels": labels}
                for name, (question, labels) in _QUESTIONS.items()
            },
        },
        tuned_kwargs=_SMALL_BLOCKS,
        legs=("rayllm", "one-question={questions: 1}", "vllm-tuned"),
    ),
    "extract": replace(
        _TICKETS,
        rows=4000,
        max_tokens=200,
        sampling_params={
            "ignore_eos": False,
            # Random weights would fill every gap with whitespace.
            "structured_outputs": {"json_schema": _SCHEMA, "disable_any_whitespace": True},
        },
        tuned_kwargs={"max_num_batched_tokens": 2048, **_SMALL_BLOCKS},
    ),
    "embed": Workload(
        None,
        rows=60_000,
        max_tokens=0,
        make_prompts=_short_rows(51),
        model="sentence-transformers/all-MiniLM-L6-v2",
        settings={"task": "embed"},
        legs=("rayllm", "sentence-transformers", "sentence-transformers-tuned", "vllm"),
    ),
}
