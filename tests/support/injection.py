"""Gives the fake engine to this process and to all that it starts. See injected/sitecustomize.py."""

import importlib
import os
import sys
from pathlib import Path

INJECTED = str(Path(__file__).with_name("injected"))
_ROOT = str(Path(__file__).parents[2])


def inject():
    folders = [INJECTED, _ROOT, *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(filter(None, folders)))
    if not getattr(sys.modules.get("sitecustomize"), "__file__", "").startswith(INJECTED):
        importlib.import_module("tests.support.injected.sitecustomize")
