"""Where a generative model's answer starts, and which tokens each label has there."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from airflow_provider_rayllm.engines.protocol import Tokens
from airflow_provider_rayllm.errors import ConfigError

NO_THINKING = {"enable_thinking": False, "thinking": False}
"""Chat templates know the switch by one of these names."""
_OPEN_THINKING = re.compile(r"<((?:\w+:)?think(?:ing)?)>(\s*)\Z")

Encode = Callable[[str], list[int]]


@dataclass(frozen=True)
class AnswerStart:
    opening: str
    """What must follow the prompt, such as the end of the thinking, or gpt-oss's final channel."""
    space: str
    """What the chat template puts between that and an answer. It belongs to the answer's first token."""
    labels: tuple[Tokens, ...]

    @classmethod
    def after(cls, prompt: str, before_an_answer: str, labels: Sequence[str], encode: Encode) -> Self:
        """``before_an_answer`` is the same prompt as the chat template writes it once it has an answer."""
        rest = before_an_answer[len(prompt) :] if before_an_answer.startswith(prompt) else ""
        if thinking := _OPEN_THINKING.search(prompt + rest):
            rest += f"{thinking[2]}</{thinking[1]}>\n\n"
        opening = rest.rstrip(" ")
        space, found = rest[len(opening) :], dict[Tokens, str]()
        for label in labels:
            tokens = _following(prompt + opening, label if label[0].isspace() else space + label, encode)
            if not tokens or tokens in found:
                other = found.get(tokens, "")
                raise ConfigError(f"The model's tokenizer cannot tell {label!r} from {other!r}. Reword it.")
            found[tokens] = label
        return cls(opening, space, tuple(found))


def _following(prompt: str, label: str, encode: Encode) -> Tokens:
    """Encoded alone, a label would gain the space that SentencePiece puts before every text."""
    for before in (prompt, "\n"):  # the label may merge with the prompt's last token
        start, whole = encode(before), encode(before + label)
        if whole[: len(start)] == start:
            return tuple(whole[len(start) :])
    return tuple(encode(label))
