"""Fetch what the demo and the tests need beyond Python packages. What is already there costs nothing."""

from __future__ import annotations

import argparse
import ctypes
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

TOOLS = Path(__file__).resolve().parents[1] / ".tools"

TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OTHER_MODELS = ("sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolVLM-256M-Instruct")


def libnuma() -> None:
    if sys.platform != "linux":
        return
    try:
        ctypes.CDLL("libnuma.so.1")
    except OSError:
        if command := install_from_debian("libnuma1"):
            sys.exit(f"vLLM needs libnuma on a CPU. Install it, then run make again:\n\n    {command}\n")


def chromium() -> None:
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        explain_skipped_tests("Chromium", install_from_debian("chromium", "chromium-driver"))


def from_conda_forge(package: str, program: str) -> None:
    if not (shutil.which(program) or (TOOLS / "bin" / program).exists()):
        explain_skipped_tests(package, install_from_conda_forge(package))


def explain_skipped_tests(missing: str, command: str | None) -> None:
    if command:
        print(f"The tests that need {missing} will be skipped. To get it:\n\n    {command}\n", flush=True)


def install_from_debian(*packages: str) -> str | None:
    """Install the packages, or return the command for someone with the rights."""
    install = ["apt-get", "install", "--yes", "--no-install-recommends", *packages]
    as_root = [] if os.geteuid() == 0 else ["sudo", "--non-interactive"]
    has_rights = not as_root or (shutil.which("sudo") and succeeds([*as_root, "true"]))
    if not (has_rights and shutil.which("apt-get")):
        return shlex.join(["sudo", *install])
    run([*as_root, "apt-get", "update", "-qq"])
    run([*as_root, "env", "DEBIAN_FRONTEND=noninteractive", *install, "-qq"])
    return None


def install_from_conda_forge(package: str) -> str | None:
    """Install the package in .tools, or return the command for when there is a conda client."""
    action = "install" if (TOOLS / "conda-meta").exists() else "create"
    arguments = [action, "--yes", "--quiet", "--prefix", str(TOOLS), "--channel", "conda-forge", package]
    for client in ("micromamba", "mamba", "conda"):
        if shutil.which(client):
            run([client, *arguments])
            return None
    return shlex.join(["micromamba", *arguments])


def models(*names: str) -> None:
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    for name in names:
        files = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
        if not all(isinstance(try_to_load_from_cache(name, file), str) for file in files):
            print(f"Downloading {name}", flush=True)
            snapshot_download(
                name,
                allow_patterns=["*.json", "*.txt", "*.jinja", "*.safetensors"],
                ignore_patterns=["onnx/*", "openvino/*", "runs/*"],
            )


def succeeds(command: list[str]) -> bool:
    return subprocess.run(command, capture_output=True, check=False).returncode == 0


def run(command: list[str]) -> None:
    print(shlex.join(command), flush=True)
    if subprocess.run(command, check=False).returncode:
        sys.exit(f"This failed: {shlex.join(command)}")


NEEDS: dict[str, Callable[[], None]] = {
    "libnuma": libnuma,
    "chromium": chromium,
    "seaweedfs": lambda: from_conda_forge("seaweedfs", "weed"),
    "postgresql": lambda: from_conda_forge("postgresql", "initdb"),
    "docker-compose": lambda: from_conda_forge("docker-compose", "docker-compose"),
    "text-model": lambda: models(TEXT_MODEL),
    "other-models": lambda: models(*OTHER_MODELS),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("needs", nargs="+", choices=NEEDS)
    for need in parser.parse_args().needs:
        NEEDS[need]()
