"""A program written against a release keeps working."""

import json
from pathlib import Path

import pytest

from tests.released.fingerprints import all_fingerprints
from tests.released.surface import surface


@pytest.mark.parametrize(
    "snapshot", sorted(Path(__file__).parent.glob("surface-*.json")), ids=lambda p: p.stem
)
def test_every_released_name_setting_flag_and_key_is_still_there_with_its_default(snapshot):
    released, present = json.loads(snapshot.read_text()), surface()
    assert {name: present.get(name, "gone") for name in released} == released


@pytest.mark.parametrize(
    "snapshot", sorted(Path(__file__).parent.glob("fingerprints-*.json")), ids=lambda p: p.stem
)
def test_every_released_setting_keeps_its_fingerprint(snapshot):
    released, present = json.loads(snapshot.read_text()), all_fingerprints()
    assert {case: present.get(case) for case in released} == released
