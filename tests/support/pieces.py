"""Texts to cut, and real tokenizers for the fake engine."""

import json
import shutil
from functools import cache
from random import Random

from airflow_provider_rayllm.client.bench.models import BenchTokenizer
from tests.support.fake_engine import FakeModel

_WORDS = """the of and to in a is that for it as with was on be by at this have from or invoice parcel
customer delivery refund unbelievably warehouse contract paragraph 2026 17.5% naïve e-mail"""


@cache
def tokenizer_of(model):
    return BenchTokenizer(model)


def with_a_tokenizer(folder, source, context, **behaviour):
    model = FakeModel(folder, max_model_len=context, **behaviour)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tokenizer_of(source).folder / name, folder)
    (folder / "config.json").write_text(json.dumps({"max_position_embeddings": context}))
    return model


def prose(seed, paragraphs, sentences=(1, 6), words=(4, 20), between="\n\n"):
    random, known = Random(seed), _WORDS.split()

    def sentence():
        return " ".join(random.choices(known, k=random.randint(*words))).capitalize() + "."

    made = (" ".join(sentence() for _ in range(random.randint(*sentences))) for _ in range(paragraphs))
    return between.join(made)


def assert_cover(text, spans):
    assert (spans[0][0], spans[-1][1]) == (0, len(text))
    for (start, end), (next_start, next_end) in zip(spans, spans[1:], strict=False):  # noqa: RUF007
        assert start < next_start <= end < next_end
