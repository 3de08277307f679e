"""How many tokens of a piece one step's prompt has room for, in each row."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from airflow_provider_rayllm.checkpoint.pieces import PIECE_COLUMNS
from airflow_provider_rayllm.engines.models.config import ModelConfig
from airflow_provider_rayllm.engines.protocol import Request
from airflow_provider_rayllm.errors import ConfigError, RowError
from airflow_provider_rayllm.io.columns import find_column
from airflow_provider_rayllm.planner.chat_format import renderer_for
from airflow_provider_rayllm.planner.model import ResolvedModel
from airflow_provider_rayllm.planner.tokenizer import load_tokenizer, require_transformers
from airflow_provider_rayllm.spec.chunk import ChunkConfig
from airflow_provider_rayllm.spec.step import Step
from airflow_provider_rayllm.tasks import task_of
from airflow_provider_rayllm.tasks.columns import (
    answer_schema,
    earlier_answers,
    stand_in,
    with_earlier_columns,
)
from airflow_provider_rayllm.tasks.prompt import PromptBuilder, preview_text
from airflow_provider_rayllm.tasks.rulers import Ruler
from airflow_provider_rayllm.tasks.tokenize import PromptTokenizer

ANY = 2**40
FEWEST_TOKENS = 16
# Where a piece meets the template, their words may take other tokens than each did alone.
_AT_THE_SEAMS = 8
_WORD = "a"


class Model:
    """What cutting needs of a step's model. Without one, tokens are estimated."""

    def __init__(self, model: ResolvedModel | None) -> None:
        self.ruler, self.context = Ruler(), None
        self.tokenizer: PromptTokenizer | None = None
        if model is None or model.step.endpoint:
            return
        step, access, identity = task_of(model.step).step_of_calls, model.access, model.identity
        require_transformers("chunk cuts with the model's tokenizer.")
        kind = renderer_for(step, identity, access)
        self.tokenizer = load_tokenizer(step, identity, access, model.encoder, kind)
        self.ruler = self.tokenizer.ruler()
        config = ModelConfig(step, identity, access)
        self.context = model.encoder.max_model_len if model.encoder else config.surest_context


class Room:
    def __init__(
        self, model: Model, steps: Sequence[Step], number: int, inputs: pa.Schema, chunk: ChunkConfig
    ) -> None:
        """``inputs`` has `PIECE_COLUMNS` too. Raises `ConfigError` if no row has room for such a piece."""
        self.ruler, self._tokenizer, self._context = model.ruler, model.tokenizer, model.context
        step, uses = steps[number], earlier_answers(steps)[number]
        # The first model counts chunk's tokens, and any other whose prompt cannot be measured.
        is_measured = bool(self._context and not step.row_function)
        self._step, self._wanted = step, (chunk.tokens if not (number and is_measured) else None) or ANY
        answers = (field for one in steps[:number] for field in answer_schema(one))
        known = with_earlier_columns(inputs, answers, uses)
        self._builder = PromptBuilder(step, input_columns=known.names)
        real = {name: find_column(name, known.names) for name in self._builder.columns}
        text = find_column(steps[0].input_column, known.names)
        self._of_the_text = [name for name in real if real[name] == text]
        self._stand_ins = {name: 10**9 for name in real if real[name] in PIECE_COLUMNS.names}
        self._stand_ins |= {
            name: stand_in(one, known.field(one).type) for name, one in real.items() if one in uses
        }
        self._earlier_tokens = sum(_longest_answer(steps[at]) for at in set(uses.values()))
        self.columns = [name for name in real if name not in (*self._of_the_text, *self._stand_ins)]
        """The row's other cells."""
        self._known: tuple[int, int] | None = None
        self._usual = self._most_in_any_row(
            chunk, {name: known.field(one).type for name, one in real.items() if one}
        )

    def _most_in_any_row(self, chunk: ChunkConfig, types: Mapping[str, pa.DataType]) -> int:
        step = self._step
        if not (chunk.tokens or self._context):
            raise ConfigError(
                f"chunk needs tokens, since the context of {step.model} is not known here. Give them, as in "
                "chunk={'tokens': 500}."
            )
        if not self._context or step.row_function:
            self.columns = []
            return self._wanted
        unused = (step.sampling_column, step.lora_config and step.lora_config.column)
        cells = {
            name: None if name in unused else stand_in(_WORD, types.get(name, pa.string()))
            for name in self.columns
        }
        if (room := self._room_with(cells, ANY)) is None:
            return self._wanted
        needed = chunk.tokens - _AT_THE_SEAMS if chunk.tokens else max(FEWEST_TOKENS, 2 * chunk.overlap)
        if room < max(needed, 1):
            way = "Lower chunk's tokens or overlap" if room >= FEWEST_TOKENS else "Shorten the prompt"
            way += ", or lower max_tokens" if self._earlier_tokens or not task_of(step).pooling else ""
            raise ConfigError(
                f"{step.model} has a context of {self._context:,} tokens, of which the prompt and the answer "
                f"leave {max(room, 0):,} for a piece. {way}."
            )
        return room

    def of(self, cells: Mapping[str, Any], text: str) -> int:
        """It may be too low for a text that fits whole."""
        if not self.columns:
            return min(self._usual, self._wanted)
        room = self._room_with(cells, min(self._wanted, len(text) * (1 if text.isascii() else 4) + 1))
        return min(self._usual if room is None else room, self._wanted)

    def _room_with(self, cells: Mapping[str, Any], enough: int) -> int | None:
        """``None`` for a row that makes no request."""
        assert self._tokenizer
        assert self._context
        if (request := self._request(cells, _WORD)) is None:
            return None
        free = self._context - self._earlier_tokens - self._answer_tokens(request)
        if self._known:  # a token has at least one byte, which spares most rows their tokenizing
            frame, times = self._known
            size = len(f"{preview_text(request)}{request.query or ''}".encode(errors="replace"))
            if frame + size + times * (enough + _AT_THE_SEAMS) <= free:
                return enough
        twice = [] if self._known else [self._request(cells, f"{_WORD} {_WORD}") or request]
        encoded = self._tokenizer.encode([request, *twice])
        sizes = [len(ids) for ids in encoded if not isinstance(ids, RowError)]
        if len(sizes) < len(encoded):
            return None
        self._known = self._known or (sizes[0], sizes[1] - sizes[0])
        times = self._known[1]  # that the prompt holds the piece
        return (free - sizes[0]) // times + 1 - _AT_THE_SEAMS if times > 0 else ANY

    def _request(self, cells: Mapping[str, Any], text: str) -> Request | None:
        try:
            asked = self._builder.build(
                {**cells, **self._stand_ins, **dict.fromkeys(self._of_the_text, text)}, ""
            )
        except (RowError, TypeError, ValueError, RecursionError):  # its worker meets the same
            return None
        return asked if isinstance(asked, Request) else None

    def _answer_tokens(self, request: Request) -> int:
        assert self._context
        if task_of(self._step).pooling:
            return 0
        sampling, half = request.sampling, self._context // 2
        if sampling.max_tokens and sampling.has_a_chosen_limit:
            return sampling.max_tokens
        return min(sampling.max_tokens or half, half)


def _longest_answer(step: Step) -> int:
    if task_of(step).answers_with != "anything":
        return max((len(label.encode()) for label in step.labels or ()), default=0)
    return step.sampling_params.max_tokens or 0
