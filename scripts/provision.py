"""Fetch what the demo and the tests need beyond Python packages. What is already there costs nothing."""

from __future__ import annotations

import argparse
import ctypes
import os
import shlex
import shutil
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TOOLS = (ROOT / ".tools").resolve()  # conda writes it into programs

TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OTHER_MODELS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    "openai/whisper-tiny",
)
WEIGHTS = "model.safetensors"
# By name, since a mirror of the hub may serve only what a model is loaded from, and no listing of its tree.
MODEL_FILES = {
    "1_Pooling/config.json",
    "added_tokens.json",
    "chat_template.json",
    "config.json",
    "config_sentence_transformers.json",
    "generation_config.json",
    "merges.txt",
    "modules.json",
    "normalizer.json",
    "preprocessor_config.json",
    "processor_config.json",
    "sentence_bert_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
}

APT_INSTALL = ("apt-get", "install", "--yes", "--no-install-recommends")

# The packages that we lack the rights or the tools to install, by the command that would do it.
left_to_the_user: defaultdict[str, list[str]] = defaultdict(list)


def libnuma() -> None:
    try:
        if sys.platform == "linux":
            ctypes.CDLL("libnuma.so.1")
    except OSError:
        install_from_debian("libnuma1")


def chromium() -> None:
    if not (os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")):
        install_from_debian("chromium")


def program(name: str, conda_package: str) -> None:
    if not (shutil.which(name) or (TOOLS / "bin" / name).exists()):
        install_from_conda_forge(conda_package)


def pgvector() -> None:
    """With the server that it was built for, which must not hide another one on the path."""
    if not any((TOOLS / "pgvector").glob("conda-meta/pgvector-*.json")):
        install_from_conda_forge("postgresql", "pgvector", prefix=TOOLS / "pgvector")


def azurite() -> None:
    """Microsoft's emulator of Azure Storage, from npm."""
    pins, folder = ROOT / "requirements" / "azurite", ROOT / ".azurite"
    installed, lock = folder / "installed.json", (pins / "package-lock.json").read_bytes()
    if installed.exists() and installed.read_bytes() == lock:
        return
    program("npm", "nodejs=20")
    os.environ["PATH"] += f"{os.pathsep}{TOOLS / 'bin'}"
    if shutil.which("npm"):
        shutil.copytree(pins, folder, dirs_exist_ok=True)
        run(["npm", "ci", f"--prefix={folder}", "--ignore-scripts", "--no-audit", "--no-update-notifier"])
        installed.write_bytes(lock)


def install_from_debian(package: str) -> None:
    as_root = [] if os.geteuid() == 0 else ["sudo", "--non-interactive"]
    has_rights = not as_root or (shutil.which("sudo") and succeeds([*as_root, "true"]))
    if has_rights and shutil.which("apt-get"):
        run([*as_root, "apt-get", "update", "-qq"])
        run([*as_root, "env", "DEBIAN_FRONTEND=noninteractive", *APT_INSTALL, "-qq", package])
    else:
        left_to_the_user[shlex.join(["sudo", *APT_INSTALL])].append(package)


def install_from_conda_forge(*packages: str, prefix: Path = TOOLS) -> None:
    action = "install" if (prefix / "conda-meta").exists() else "create"
    arguments = [action, "--yes", "--quiet", "--prefix", str(prefix), "--channel", "conda-forge"]
    if client := next(filter(shutil.which, ("micromamba", "mamba", "conda")), None):
        run([client, *arguments, *packages])
    else:
        left_to_the_user[shlex.join(["micromamba", *arguments])].extend(packages)


def models(*names: str) -> None:
    from huggingface_hub import hf_hub_download, model_info, try_to_load_from_cache

    for name in names:
        if not isinstance(try_to_load_from_cache(name, WEIGHTS), str):
            print(f"Downloading {name}", flush=True)
            listed = {file.rfilename for file in model_info(name).siblings or ()}
            # Weights last, so that an interrupted download is taken up again.
            for file in (*sorted(listed & MODEL_FILES), WEIGHTS):
                hf_hub_download(name, file)


def succeeds(command: list[str]) -> bool:
    return subprocess.run(command, capture_output=True, check=False).returncode == 0


def run(command: list[str]) -> None:
    print(shlex.join(command), flush=True)
    if subprocess.run(command, check=False).returncode:
        sys.exit(f"This failed: {shlex.join(command)}")


NEEDS: dict[str, Callable[[], None]] = {
    "libnuma": libnuma,
    "chromium": chromium,
    "seaweedfs": lambda: program("weed", "seaweedfs"),
    "azurite": azurite,
    "postgresql": lambda: program("initdb", "postgresql"),
    "pgvector": pgvector,
    "docker-compose": lambda: program("docker-compose", "docker-compose"),
    "text-model": lambda: models(TEXT_MODEL),
    "other-models": lambda: models(*OTHER_MODELS),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("needs", nargs="+", choices=NEEDS)
    for need in parser.parse_args().needs:
        NEEDS[need]()
    if left_to_the_user:
        line = " && ".join(" ".join([command, *packages]) for command, packages in left_to_the_user.items())
        hint = "\nmicromamba is a single file: https://mamba.readthedocs.io" if "micromamba" in line else ""
        sys.exit(f"Some programs are missing. Run this, then make again:\n\n    {line}\n{hint}")
