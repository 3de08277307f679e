"""A folder of mixed documents to vectors, beside a plain script with sentence-transformers.

    python -m tests.benchmarks.documents [--documents 10000] [--legs script job warm]

The script parses with the same libraries and cuts windows of tokens, on a pool of all cores, while its model
loads. Without the start, the script has its pool and its model, and the job a cluster and warm engines.
"""

import argparse
import io
import itertools
import json
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import textwrap
import time
import zipfile
from functools import cache
from pathlib import Path
from xml.etree import ElementTree

from tests.support.documents import docx, paragraph, pdf, table

MODEL, TOKENS, OVERLAP = "sentence-transformers/all-MiniLM-L6-v2", 240, 40
KINDS = ("pdf", "docx", "html", "md", "txt")
WORD = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"


@cache
def tokenizer():
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    found = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    found.no_truncation()
    found.no_padding()
    return found


@cache
def vocabulary():
    """Words as frequent as in prose. Every other one of the rare ones takes several tokens."""
    known = sorted(tokenizer().get_vocab().items(), key=lambda pair: pair[1])
    words = [word for word, _ in known if word.isascii() and word.isalpha() and len(word) > 1]
    words += [one + two for one, two in zip(words[2000:], words[:1999:-1], strict=True)]
    return words, list(itertools.accumulate(1 / rank for rank in range(3, len(words) + 3)))


def write_document(path):
    chance, (words, weights) = random.Random(path.name), vocabulary()

    def sentence():
        return (
            " ".join(chance.choices(words, cum_weights=weights, k=chance.randint(8, 24))).capitalize() + "."
        )

    def section():
        return [sentence(), *(" ".join(sentence() for _ in range(chance.randint(3, 7))) for _ in range(5))]

    pages = [section() for _ in range(chance.randint(2, 8))]
    cells = [[chance.choice(words) for _ in range(4)] for _ in range(5)]
    match path.suffix:
        case ".pdf":
            data = pdf(*("\n".join(textwrap.fill(one, 105) for one in page) for page in pages))
        case ".docx":
            body = "".join(paragraph(one) for page in pages for one in page)
            data = docx(body + table(*(map(paragraph, row) for row in cells)), footer=paragraph(path.stem))
        case ".html":
            body = "".join(f"<h2>{title}</h2><p>{'<p>'.join(rest)}" for title, *rest in pages)
            rows = "".join(f"<tr><td>{'<td>'.join(row)}" for row in cells)
            data = f"<title>{path.stem}</title>{body}<table>{rows}</table>".encode()
        case suffix:
            data = "\n\n".join("## " * (suffix == ".md") + "\n\n".join(page) for page in pages).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def text_of(path):
    import pypdfium2
    from selectolax.lexbor import LexborHTMLParser

    data = path.read_bytes()
    if path.suffix == ".pdf":
        return "\n\n".join(page.get_textpage().get_text_range() for page in pypdfium2.PdfDocument(data))
    if path.suffix == ".docx":
        body = ElementTree.fromstring(zipfile.ZipFile(io.BytesIO(data)).read("word/document.xml"))
        return "\n\n".join("".join(one.itertext()) for one in body.iter(f"{WORD}p"))
    return LexborHTMLParser(data).text(separator="\n") if path.suffix == ".html" else data.decode()


def chunks_of(path):
    text = text_of(path)
    spans = tokenizer().encode(text, add_special_tokens=False).offsets
    windows = (spans[at : at + TOKENS] for at in range(0, max(len(spans) - OVERLAP, 1), TOKENS - OVERLAP))
    return [(str(path), text[window[0][0] : window[-1][1]]) for window in windows]


def plain_script(folder, began):
    def parse():
        return pool.map_async(chunks_of, sorted((folder / "in").rglob("*.*")), 16)

    def embed(parsing):
        paths, texts = zip(*itertools.chain.from_iterable(parsing.get()), strict=True)
        vectors = model.encode(list(texts), batch_size=256).astype("float32")
        column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
        rows = pa.table({"path": paths, "text": texts, "vector": column})
        pq.write_table(rows, folder / "script.parquet", use_dictionary=False)
        return len(rows)

    with multiprocessing.Pool(len(os.sched_getaffinity(0))) as pool:
        parsing = parse()
        import pyarrow as pa
        import pyarrow.parquet as pq
        from sentence_transformers import SentenceTransformer

        model = SentenceTransformer(MODEL)
        model = model.half() if model.device.type == "cuda" else model
        rows, again = embed(parsing), time.time()
        embed(parse())
    print(json.dumps({"rows": rows, "whole": again - began, "without the start": time.time() - again}))


def last_line_of(*command):
    done = subprocess.run([sys.executable, "-m", *map(str, command)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stdout[-2000:]}\n{done.stderr[-4000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def job(folder, name, *flags):
    settings = {
        "model": MODEL,
        "task": "embed",
        "input_path": str(folder / "in"),
        "input_options": {"format": "documents"},
        "input_column": "text",
        "chunk": {"tokens": TOKENS, "overlap": OVERLAP},
        "output_path": str(folder / name),
    }
    (config := folder / f"{name}.yaml").write_text(json.dumps(settings))
    began = time.time()
    summary = last_line_of("airflow_provider_rayllm.client.cli", "run", "--json", "--config", config, *flags)
    seconds, first = time.time() - began, summary["first_request_at"] - began
    print(
        f"{name}: {summary['rows_total']:,} rows in {seconds:.1f} s, the first after {first:.1f} s; "
        f"engines start in {summary['engine_start_seconds']:.1f} s, {summary['engines_reused']} reused",
        flush=True,
    )
    return seconds


def warm_job(folder):
    from airflow_provider_rayllm.client.cluster.embedded import embedded_ray

    with embedded_ray() as ray:
        os.environ["RAY_AUTH_TOKEN"] = ray.cluster.token
        flags = ("--ray-address", ray.cluster.address, "--keep-warm", 600)
        job(folder, "on-a-cluster", *flags)
        return job(folder, "warm", *flags)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--documents", type=int, default=10_000)
    parser.add_argument("--legs", nargs="+", default=["script", "job", "warm"])
    parser.add_argument("--script", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.script:
        return plain_script(Path(args.script[0]), float(args.script[1]))
    with tempfile.TemporaryDirectory() as name:
        folder, ours, theirs = Path(name), {}, {}
        paths = [folder / f"in/{at // 500}/{at}.{KINDS[at % len(KINDS)]}" for at in range(args.documents)]
        with multiprocessing.Pool(len(os.sched_getaffinity(0))) as pool:
            pool.map(write_document, paths, 32)
        print(
            f"{len(paths):,} documents of {sum(path.stat().st_size for path in paths) >> 20} MiB", flush=True
        )
        if "script" in args.legs:
            theirs = last_line_of("tests.benchmarks.documents", "--script", folder, time.time())
            print(f"script: {theirs['rows']:,} rows in {theirs['whole']:.1f} s", flush=True)
        if "job" in args.legs:
            ours["whole"] = job(folder, "job")
        if "warm" in args.legs:
            ours["without the start"] = warm_job(folder)
    for span in ("whole", "without the start"):
        seconds = {"script": theirs.get(span), "job": ours.get(span)}
        parts = [f"{who} {one:.1f} s" for who, one in seconds.items() if one]
        print(f"{span}:", ", ".join(parts), f"({theirs[span] / ours[span]:.2f} x)" if len(parts) == 2 else "")


if __name__ == "__main__":
    main()
