"""The splitter, against real tokenizers."""

from itertools import pairwise
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_provider_rayllm.tasks import splitting_pool
from airflow_provider_rayllm.tasks.rulers import CountingRuler, Ruler, TokenRuler
from airflow_provider_rayllm.tasks.splitting import Limit, spans_of
from airflow_provider_rayllm.tasks.splitting_pool import SplittingPool, Text
from tests.support.engines import EMBEDDING_MODEL, TEXT_MODEL
from tests.support.pieces import assert_cover, prose, tokenizer_of

pytestmark = pytest.mark.slow

FAMILY = "👨\u200d👩\u200d👧"
PARTS = ["word", " ", " ", "unbelievably", ". ", "\n\n", "\r\n", "\t", "日本語。", "🙂", FAMILY, "İ", "[SEP]"]
PARTS += ["x" * 90, " " * 70, "<|im_end|>", "e\u0301", "12345", "\x00", "A+b/"]
TEXTS = st.lists(
    st.tuples(st.sampled_from(PARTS) | st.text(max_size=9), st.integers(1, 30)), max_size=25
).map(lambda parts: "".join(part * times for part, times in parts))


@pytest.fixture(scope="module")
def rulers():
    """Each with a count that it has no part in."""
    words, pairs = tokenizer_of(EMBEDDING_MODEL), tokenizer_of(TEXT_MODEL)
    words._tokenizer.no_padding()
    return {
        "bytes": (Ruler(), lambda text: -(-len(text.encode()) // 3)),
        "words": (TokenRuler(words._tokenizer.to_str()), words.count_tokens),
        "pairs": (TokenRuler(pairs._tokenizer.to_str()), pairs.count_tokens),
        "lower": (
            TokenRuler(pairs._tokenizer.to_str(), True),
            lambda one: pairs.count_tokens(one.lower()),
        ),
        "counts": (CountingRuler(pairs.count_tokens), pairs.count_tokens),
    }


@pytest.mark.parametrize("kind", ["bytes", "words", "pairs", "lower", "counts"])
@settings(max_examples=25, deadline=None, derandomize=True)
@given(text=TEXTS, tokens=st.integers(1, 120), share=st.sampled_from([0, 0, 0.2, 0.9]))
def test_the_pieces_cover_any_text_and_fit(rulers, kind, text, tokens, share):
    ruler, count = rulers[kind]
    spans = spans_of(text, [Limit(ruler, tokens)], overlap := int(share * tokens))
    assert_cover(text, spans)
    assert all(count(text[start:end]) <= tokens or end - start == 1 for start, end in spans)
    assert overlap or "".join(text[start:end] for start, end in spans) == text


@settings(max_examples=12, deadline=None, derandomize=True)
@given(text=TEXTS, tokens=st.tuples(st.integers(8, 80), st.integers(8, 80)))
def test_a_piece_fits_each_of_several_tokenizers(rulers, text, tokens):
    both = list(zip((rulers["words"], rulers["pairs"]), tokens, strict=True))
    spans = spans_of(text, [Limit(ruler, most) for (ruler, _), most in both], 3)
    assert_cover(text, spans)
    assert all(count(text[start:end]) <= most for start, end in spans for (_, count), most in both)


LAYOUTS = {
    "prose": lambda seed: prose(seed, 150),
    "even paragraphs": lambda seed: prose(seed, 150, (3, 3), (10, 10)),
    "one line": lambda seed: prose(seed, 150, between=" ").replace(".", ""),
    "no spaces": lambda seed: "".join(map(chr, Random(seed).choices(range(0x4E00, 0x4F00), k=6000))),
}


@pytest.mark.parametrize("kind", ["bytes", "words", "pairs"])
@settings(max_examples=8, deadline=None, derandomize=True)
@given(
    layout=st.sampled_from(list(LAYOUTS)),
    seed=st.integers(0, 1000),
    place=st.floats(0, 0.5),
    added=st.sampled_from(["x", " two words", "\n\n" + prose(1, 1, (3, 3), (10, 10)), ""]),
    overlap=st.sampled_from([0, 20]),
)
def test_an_edit_leaves_most_pieces_as_they_were(rulers, kind, layout, seed, place, added, overlap):
    text = LAYOUTS[layout](seed)
    at = int(place * len(text))
    before, after = (
        {one[start:end] for start, end in spans_of(one, [Limit(rulers[kind][0], 120)], overlap)}
        for one in (text, text[:at] + added + text[at + (0 if added else 200) :])
    )
    assert len(after - before) <= len(after) / 4


def test_pieces_end_with_sentences_are_well_filled_and_overlap_by_words(rulers):
    (ruler, count), text = rulers["words"], prose(0, 300)
    spans = spans_of(text, [Limit(ruler, 240)], 40)
    assert all(
        text[start:end].rstrip().endswith(".") and text[start - 1] in " \n" for start, end in spans[1:]
    )
    assert all(30 <= count(text[start:end]) <= 40 for (_, end), (start, _) in pairwise(spans))
    assert count(text) / len(spans) > 0.65 * 200


def test_an_emoji_of_several_characters_stays_whole():
    assert all(start % len(FAMILY) == 0 for start, _ in spans_of(FAMILY * 200, [Limit(Ruler(), 30)]))


@pytest.mark.parametrize(
    "kind", ["bytes", *(pytest.param(one, marks=pytest.mark.extended) for one in ("words", "pairs"))]
)
def test_a_megabyte_without_a_space(rulers, kind):
    (ruler, count), text = rulers[kind], "".join(Random(0).choices("abcdefghijklmnop+/", k=2**20))
    spans = spans_of(text, [Limit(ruler, 240)], 40)
    assert_cover(text, spans)
    assert max(count(text[start:end]) for start, end in spans[::20]) <= 240


def test_a_text_is_tokenized_about_once(rulers, mocker):
    text, marks = prose(0, 300), mocker.spy(TokenRuler, "marks")
    spans_of(text, [Limit(rulers["pairs"][0], 240)], 40)
    assert sum(len(call.args[1]) for call in marks.call_args_list) < 1.3 * len(text)


def test_processes_cut_as_this_one_does(rulers, monkeypatch):
    monkeypatch.setattr(splitting_pool, "_CHARACTERS_WORTH_PROCESSES", 1)
    monkeypatch.setattr(splitting_pool, "_CHARACTERS_IN_A_BATCH", 5000)
    ruler, texts = rulers["words"][0], [prose(seed, seed) for seed in range(20)]
    pool = SplittingPool([ruler])
    try:
        found = list(pool.spans([Text(text, [50], 5) for text in texts]))
    finally:
        pool.close()
    assert found == [spans_of(text, [Limit(ruler, 50)], 5) for text in texts]
