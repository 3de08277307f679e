import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from airflow_provider_rayllm.client.bench.plan import BenchOptions, make_plan
from airflow_provider_rayllm.io.storage.router import Storage


@pytest.fixture
def word_tokenizer(tmp_path, monkeypatch):
    """The folder of a tokenizer with one token for each word."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    words = ["<unk>", "a", *(first + second for first in "bcdfg" for second in "aeiou")]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    folder = tmp_path / "tokenizer"
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder)


@pytest.fixture
def plan(word_tokenizer, tmp_path):
    def make(**options):
        options = {"tokenizer": word_tokenizer, "prompts": 12, **options}
        return make_plan(BenchOptions(**options), tmp_path, Storage())

    return make
