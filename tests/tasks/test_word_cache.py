import random

import pytest
from tokenizers import BertWordPieceTokenizer, Tokenizer, pre_tokenizers

from airflow_provider_rayllm.tasks import word_cache
from airflow_provider_rayllm.tasks.word_cache import WordCache

PIECES = [*"abeAÉλΣ中文.[]'", " ", " ", " ", "\n", "\t", "\u00a0", "\u0301", "\0", "[SEP]", "😀", "ab" * 60]


def bert(lowercase=True):
    words = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]", "ab", *"abeAÉλς中.[]", "##a", "##b", "##e", "##λ"]
    made = BertWordPieceTokenizer({word: at for at, word in enumerate(words)}, lowercase=lowercase)
    return Tokenizer.from_str(made.to_str())


@pytest.mark.parametrize("lowercase", [True, False])
def test_words_give_the_ids_of_the_whole_text_and_the_cache_stays_small(lowercase, mocker):
    mocker.patch.object(word_cache, "MOST_WORDS", 100)
    draw, tokenizer = random.Random(0), bert(lowercase)
    texts = ["".join(draw.choices(PIECES, k=draw.randrange(9))) for _ in range(3000)]
    cache = WordCache.of(tokenizer)
    assert cache.encode([*texts, " " * 9999]) == [one.ids for one in tokenizer.encode_batch([*texts, ""])]
    assert (len(cache.known), max(map(len, cache.known)) <= 32) == (100, True)
    assert cache.encode(["ab a", ""]) == [one.ids for one in tokenizer.encode_batch(["ab a", ""])]


def test_pairs_and_a_script_without_spaces_are_left_to_the_tokenizer():
    cache = WordCache.of(bert())
    assert [cache.encode(texts) for texts in ([("a", "b")], ["中文" * 20])] == [None, None]


def test_a_tokenizer_that_looks_across_spaces_gets_no_cache():
    with_a_phrase, with_spaces_in_tokens = bert(), bert()
    with_a_phrase.add_tokens(["a b"])
    with_spaces_in_tokens.pre_tokenizer = pre_tokenizers.Metaspace()
    assert (WordCache.of(with_a_phrase), WordCache.of(with_spaces_in_tokens)) == (None, None)
