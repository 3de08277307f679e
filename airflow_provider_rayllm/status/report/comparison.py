"""The page of ``rayllm compare --html``."""

import re
from difflib import SequenceMatcher

from markupsafe import Markup

from airflow_provider_rayllm.status.compare import wording
from airflow_provider_rayllm.status.compare.result import Comparison
from airflow_provider_rayllm.status.report.page import render

_LONGEST_TEXT = 2000
_WORDS = re.compile(r"\w+\s*|\W\s*")


def render_comparison(result: Comparison) -> str:
    return render("comparison.html", live=None, result=result, wording=wording, marked=_marked)


def _marked(a: str, b: str) -> tuple[Markup, Markup]:
    """Each text, with the words marked that the other lacks."""
    old, new = (_WORDS.findall(text) for text in wording.from_the_difference(a, b, _LONGEST_TEXT))
    left, right = Markup(), Markup()
    for change, old_start, old_end, new_start, new_end in SequenceMatcher(None, old, new).get_opcodes():
        gone, added = "".join(old[old_start:old_end]), "".join(new[new_start:new_end])
        left += Markup("<del>{}</del>").format(gone) if gone and change != "equal" else gone
        right += Markup("<ins>{}</ins>").format(added) if added and change != "equal" else added
    return left, right
