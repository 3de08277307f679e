"""Lays the newest vLLM's Python over the CPU kernels in .venv: newest_vllm.py REQUIREMENTS FOLDER.

That vLLM has no CPU build on PyPI. mypy reads its source from FOLDER. With FOLDER on PYTHONPATH and
TRITON_INTERPRET=1, its own model runner answers a row on a CPU, at a token in a second or so.
"""

import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

requirements, folder = sys.argv[1], Path(sys.argv[2])
shutil.rmtree(folder, ignore_errors=True)
install = ["pip", "install", "--quiet", "--no-deps", "--require-hashes", "--python", sys.executable]
subprocess.run([sys.executable, "-m", "uv", *install, "--target", folder, "-r", requirements], check=True)

for built_for_cuda in (folder / "vllm").rglob("*.so"):
    built_for_cuda.unlink()
for built_for_cpus in Path(find_spec("vllm").origin).parent.glob("*.so"):
    (folder / "vllm" / built_for_cpus.name).symlink_to(built_for_cpus)


def rewrite(file: Path, old: str, new: str) -> None:
    text = file.read_text()
    if old not in text:
        sys.exit(f"{file} no longer holds {old!r}. Adapt {__file__} to this vLLM.")
    file.unlink()  # it may be a hard link into uv's cache
    file.write_text(text.replace(old, new, 1))


# vLLM chooses its platform by its version's suffix, and takes only a Triton that can compile for it.
(details,) = folder.glob("vllm-*.dist-info")
version = details.stem.removeprefix("vllm-")
rewrite(details / "METADATA", f"\nVersion: {version}", f"\nVersion: {version}+cpu")
rewrite(folder / "vllm/triton_utils/importing.py", "\nif not HAS_TRITON:", "\nHAS_TRITON = True\nif False:")
subprocess.run([sys.executable, "-m", "compileall", "-qq", "-j0", folder], check=False)
