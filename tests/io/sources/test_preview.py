import json
import subprocess
import sys

import pytest

from airflow_provider_rayllm.client.cli import preview_rows
from airflow_provider_rayllm.client.cli.main import main
from tests.support.inputs import write

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA = {"architectures": ["LlamaForCausalLM"]}


@pytest.fixture
def preview(capsys):
    def run(path, *flags, code=0):
        assert main(["preview", "--input", str(path), "--input-column", "prompt", *map(str, flags)]) == code
        return capsys.readouterr()

    return run


def lines_of(printed):
    return [json.loads(line, parse_constant=pytest.fail) for line in printed.out.splitlines()]


def test_json_has_one_line_for_each_row(tmp_path, preview):
    path = write(tmp_path / "lang=de/a.csv", "ID;Prompt \n007;{lang} {{ x }} 100%s\n8;a;b\n9;\n")
    good, malformed, empty = lines_of(
        preview(tmp_path, "--json", "--template", '{input} in {lang}: {"a": 1}')
    )
    assert good == {
        "row": {"ID": "007", "Prompt": "{lang} {{ x }} 100%s", "lang": "de"},
        "prompt": '{lang} {{ x }} 100%s in de: {"a": 1}',
        "error": None,
    }
    assert (malformed["prompt"], malformed["error"].partition(": ")[0]) == (None, f"{path}, line 3")
    assert (empty["row"]["ID"], empty["prompt"], "empty" in empty["error"]) == ("9", None, True)


def test_a_limit_leaves_later_files_unopened(tmp_path, preview):
    write(tmp_path / "1.jsonl", '{"prompt": "a", "score": Infinity}\n{"prompt": "b"}')
    write(tmp_path / "2.parquet", "damaged")
    assert [line["prompt"] for line in lines_of(preview(tmp_path, "--json", "--limit", 1))] == ["a"]
    assert "2.parquet cannot be read" in preview(tmp_path, "--json", code=1).err


def test_people_see_how_the_file_was_understood(tmp_path, preview):
    rows = "".join(f"{index}\tcaf\xe9 \x1b[2J{index}\n" for index in range(7))
    out = preview(write(tmp_path / "a.csv", f"Tickets\n\nid\tprompt\n{rows}7\n".encode("utf-16"))).out
    assert "8 rows in 1 file" in out
    assert "CSV, utf-16-le, delimiter '\\t', header on line 3" in out
    assert out.count("  | caf\xe9 \\x1b[2J") == 5
    assert f"Rows with errors: 1\n  {tmp_path}/a.csv, line 11: " in out


def test_a_large_input_is_estimated_from_all_over_it(tmp_path, preview, monkeypatch):
    monkeypatch.setattr(preview_rows, "_SLICE_ROWS", 5)
    monkeypatch.setattr(preview_rows, "_SAMPLE_ROWS", 20)
    out = preview(write(tmp_path / "a.jsonl", '{"prompt": "a"}\n' * 50 + '{"prompt": null}\n' * 50)).out
    assert "estimated from 20 rows:\nRows with errors: about 50\n" in out


def test_a_wrong_column_is_refused_with_those_that_exist(tmp_path, preview):
    printed = preview(write(tmp_path / "a.csv", "id,prompts\n1,a\n"), "--json", code=1)
    assert (printed.out, "Did you mean 'prompts'?" in printed.err) == ("", True)


def test_a_config_file_chooses_the_input_and_the_prompt(tmp_path, preview):
    for day in (1, 2):
        write(tmp_path / f"in/dt=2026-12-0{day}/a.txt", "prompt:id\na:1\n")
    config = {
        "input_options": {"delimiter": ":"},
        "partitions": {"start": "2026-12-02"},
        "prompt_config": {"system_prompt": "Be brief.", "template": "{dt}: {input}"},
    }
    printed = preview(tmp_path / "in", "--json", "--config", write(tmp_path / "job.yaml", json.dumps(config)))
    assert [line["prompt"] for line in lines_of(printed)] == ["2026-12-02: a"]


@pytest.mark.slow
def test_preview_loads_neither_ray_nor_an_engine(tmp_path):
    program = (
        "import sys; from airflow_provider_rayllm.client.cli.main import main; main(sys.argv[1:]); "
        "print({'ray', 'vllm', 'torch', 'transformers', 'airflow'} & set(sys.modules))"
    )
    flags = ["preview", "--input", write(tmp_path / "a.csv", "p\na\n"), "--input-column", "p", "--json"]
    printed = subprocess.check_output([sys.executable, "-c", program, *flags], text=True)
    assert printed.splitlines() == ['{"row": {"p": "a"}, "prompt": "a", "error": null}', "set()"]


@pytest.mark.slow
@pytest.mark.parametrize("has_vllm", [True, False])
def test_a_model_gives_token_counts_and_the_rows_that_are_too_long(tmp_path, preview, monkeypatch, has_vllm):
    if not has_vllm:
        monkeypatch.setitem(sys.modules, "vllm", None)
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    prompts = ["Hello", "word " * 9000, "What is two and two?"]
    counts = [
        len(
            tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)[
                "input_ids"
            ]
        )
        for text in prompts
    ]
    path = write(tmp_path / "a.jsonl", "\n".join(json.dumps({"prompt": text}) for text in prompts))
    printed = preview(path, "--json", "--model", MODEL)
    assert [line["prompt_tokens"] for line in lines_of(printed)] == counts
    rendered = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hello"}], add_generation_prompt=True, tokenize=False
    )
    assert lines_of(printed)[0]["rendered_prompt"] == rendered
    assert ["too long" in str(line["error"]) for line in lines_of(printed)] == [False, True, False]
    assert f"Prompt tokens: {counts[0] + counts[2]} " in printed.err
    assert f"8,192 tokens: 1\n  {path}, row 2: {counts[1]:,} tokens" in printed.err

    tokenizer.save_pretrained(tmp_path / "model")
    write(
        tmp_path / "model/config.json",
        json.dumps({"model_type": "llama", "max_position_embeddings": counts[2], **LLAMA}),
    )
    assert f"{counts[2]} tokens: 2\n" in preview(path, "--model", tmp_path / "model", "--limit", 1).out
