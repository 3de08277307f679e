import textwrap

import pytest


@pytest.fixture
def module(tmp_path):
    """Writes a file of the user's, and returns the name of its function `f`."""

    def write(source, name="mine.py"):
        path = tmp_path / "code" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source).lstrip("\n"))
        return f"{path}:f"

    return write
