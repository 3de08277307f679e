"""DRY against its vectors and a brute-force reference, under each way that vLLM manages a batch."""

import json
import math
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_provider_rayllm import SamplingParams
from airflow_provider_rayllm.engines.vllm.dry import extra_args
from tests.support.dry import reference_penalties

pytestmark = pytest.mark.slow  # torch takes seconds to import

TEXTS = [f"<{token}>" for token in range(8)]
SLOTS = 5


@pytest.fixture(scope="module", autouse=True)
def _import_torch():
    global torch, batch, DryRows, DrySlots
    torch = pytest.importorskip("torch")
    from airflow_provider_rayllm.engines.vllm.dry import batch
    from airflow_provider_rayllm.engines.vllm.dry.rows import DryRows
    from airflow_provider_rayllm.engines.vllm.dry.slots import DrySlots


@dataclass
class Sequence:
    prompt: list
    dry: dict | None
    output: list = field(default_factory=list)

    @property
    def sampling(self):
        if self.dry is None:
            return SimpleNamespace(extra_args=None)
        ours = SamplingParams(
            dry_multiplier=self.dry["multiplier"],
            dry_base=self.dry["base"],
            dry_allowed_length=self.dry["allowed_length"],
            dry_penalty_last_n=self.dry["last_n"],
            dry_sequence_breakers=[TEXTS[token] for token in self.dry["breakers"]],
        )
        return SimpleNamespace(extra_args=extra_args(ours))

    def expected(self):
        penalties = reference_penalties(self.prompt + self.output, **self.dry) if self.dry else {}
        return pytest.approx([-penalties.get(token, 0) for token in range(len(TEXTS))], rel=1e-4)


def change(removed=(), added=(), moved=()):
    return SimpleNamespace(
        removed=removed,
        added=[(row, one.sampling, one.prompt, one.output) for row, one in added],
        moved=[(source, target, SimpleNamespace(name=name)) for source, target, name in moved],
    )


def rows_with(*sequences):
    rows = DryRows(TEXTS, SLOTS, torch.device("cpu"))
    rows.update(change(added=enumerate(sequences)))
    return rows


def penalized(rows, count=1):
    logits = torch.zeros(count, len(TEXTS))
    rows.penalize(logits)
    return logits


def usual(**changes):
    return {"multiplier": 0.8, "base": 1.75, "allowed_length": 2, "last_n": -1, "breakers": [], **changes}


@pytest.mark.parametrize("token_by_token", [False, True])
def test_the_published_vectors(shared_data, token_by_token):
    vectors = json.loads((shared_data / "dry_vectors.json").read_text())
    for vector in vectors["llama_cpp"]["vectors"] + vectors["derived"]["vectors"]:
        dry = {name: vector[name] for name in ("multiplier", "base", "allowed_length")}
        dry |= {"last_n": vector["penalty_last_n"], "breakers": [token for (token,) in vector["breakers"]]}
        split = 1 if token_by_token else len(vector["history"])
        sequence = Sequence(vector["history"][:split], dry)
        rows = rows_with(sequence)
        for token in vector["history"][split:]:
            penalized(rows)
            sequence.output.append(token)
        (logits,) = penalized(rows)
        if "expected_probs" in vector:
            before = torch.tensor(vector["input_probs"]).log()
            after = (before + logits[: len(before)]).softmax(0)
            assert after.tolist() == pytest.approx(vector["expected_probs"], abs=1e-5), vector["name"]
        else:
            found = {str(token): -value for token, value in enumerate(logits.tolist()) if value}
            assert found == pytest.approx(vector["expected_logit_penalties"], rel=1e-5), vector["name"]


tokens = st.integers(0, 2)
sequences = st.builds(
    Sequence,
    st.lists(tokens, min_size=1, max_size=20),
    st.none()
    | st.fixed_dictionaries(
        {
            "multiplier": st.sampled_from([0.5, 0.8]),
            "base": st.sampled_from([1.0, 1.1, 1.75, 1e12]),
            "allowed_length": st.integers(1, 3),
            "last_n": st.just(-1) | st.integers(1, 15),
            "breakers": st.sampled_from([[], [], [0], [2], [1, 5]]),
        }
    ),
    st.builds(list),
)


@settings(max_examples=120, deadline=None, database=None)
@given(st.lists(sequences, min_size=3, max_size=12), st.randoms(use_true_random=True))
def test_state_follows_requests_that_are_added_moved_and_removed(waiting, random):
    rows, running = rows_with(), []
    for _ in range(15):
        removed, added, moved = [], [], []
        for row in range(len(running)):
            if random.random() < 0.15:
                waiting.append(running[row])  # preempted: it returns with its answer so far
                running[row] = None
                removed.append(row)
        while waiting and random.random() < 0.6 and (removed or len(running) < SLOTS):
            row = removed.pop(0) if removed else len(running)
            running[row : row + 1] = [waiting.pop(0)]
            added.append((row, running[row]))
        while None in running:
            if (last := running.pop()) is not None:
                moved.append((len(running), running.index(None), "UNIDIRECTIONAL"))
                running[running.index(None)] = last
        if len(running) > 1 and random.random() < 0.5:
            first, second = random.sample(range(len(running)), 2)
            running[first], running[second] = running[second], running[first]
            moved.append((first, second, "SWAP"))
        rows.update(change(removed, added, moved))
        for sequence, logits in zip(running, penalized(rows, len(running)).tolist(), strict=True):
            assert logits == sequence.expected()
            sequence.output += [random.randrange(3)] * random.choice([0, 1, 1, 1, 1, 2])


@settings(max_examples=120, deadline=None, database=None)
@given(st.lists(sequences, min_size=3, max_size=12), st.randoms(use_true_random=True), st.booleans())
def test_state_follows_slots_through_chunked_prefill_and_preemption(waiting, random, in_small_groups):
    states = SimpleNamespace(
        max_num_reqs=SLOTS,
        device=torch.device("cpu"),
        prefill_len=SimpleNamespace(np=np.zeros(SLOTS, dtype=np.int32)),
        all_token_ids=SimpleNamespace(gpu=torch.randint(-5, 50, (SLOTS, 64), dtype=torch.int32)),
    )
    slots, running, computed = DrySlots(TEXTS, states), {}, {}
    with pytest.MonkeyPatch.context() as patch:
        if in_small_groups:
            for name, value in {"_STEP_ELEMENTS": 40, "_LOAD_ELEMENTS": 100, "_WIDTH_STEP": 2}.items():
                patch.setattr(batch, name, value)
        for _ in range(20):
            for slot in range(SLOTS):
                if slot in running and random.random() < 0.1:
                    waiting.append(running.pop(slot))
                if slot not in running and waiting and random.random() < 0.5:
                    running[slot], computed[slot] = waiting.pop(0), 0
                    history = running[slot].prompt + running[slot].output
                    states.prefill_len.np[slot] = len(history)
                    states.all_token_ids.gpu[slot, : len(history)] = torch.tensor(history)
                    assert slots.add(slot, running[slot].sampling) == (running[slot].dry is not None)
            slots.load_added()
            scheduled = random.sample(list(running), max(0, len(running) - random.randrange(2)))
            histories = [running[slot].prompt + running[slot].output for slot in scheduled]
            for slot, history in zip(scheduled, histories, strict=True):
                computed[slot] = min(len(history), computed[slot] + 8)
            positions = [computed[slot] - 1 for slot in scheduled]
            last = [history[position] for history, position in zip(histories, positions, strict=True)]
            logits = torch.zeros(len(scheduled), len(TEXTS) + 3)[:, : len(TEXTS)]  # vLLM cuts off padding
            mapping = np.array(scheduled, dtype=np.int32)
            slots.penalize(logits, mapping, torch.tensor(last, dtype=torch.int32), torch.tensor(positions))
            for slot, history, row in zip(scheduled, histories, logits.tolist(), strict=True):
                if computed[slot] == len(history):
                    assert row == running[slot].expected()
                    running[slot].output.append(random.randrange(3))


def test_a_placeholder_of_async_scheduling_never_stays_in_the_history():
    sequence = Sequence([0, 1, 2, 3, 0], usual())
    rows = rows_with(sequence)
    penalized(rows)
    sequence.output.append(-1)
    assert not penalized(rows).any()
    sequence.output[:] = [1, 2]
    assert penalized(rows)[0].tolist() == sequence.expected()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_huge_penalty_stays_finite_and_a_masked_token_stays_masked(dtype):
    rows = rows_with(Sequence([7] * 300, usual(multiplier=100)), Sequence([7] * 300, usual()))
    logits = torch.zeros(2, len(TEXTS), dtype=getattr(torch, dtype))
    logits[1, 7] = -math.inf
    rows.penalize(logits)
    assert logits[:, 7].tolist() == [torch.finfo(logits.dtype).min, -math.inf]


def test_token_ids_outside_the_vocabulary_break_a_repeat_and_raise_nothing():
    logits = penalized(rows_with(Sequence([0, 1, 999, 0, 1, 2, 999, 0, 1], usual())))
    assert logits[0].tolist() == pytest.approx([0, 0, -0.8, 0, 0, 0, 0, 0])


def test_malformed_extra_args_mean_no_dry():
    rows = rows_with()
    sampling = SimpleNamespace(extra_args={"rayllm_dry": ["much"]})
    rows.update(SimpleNamespace(removed=[], moved=[], added=[(0, sampling, [7] * 9, [])]))
    assert not penalized(rows).any()
