"""What a chunk holds beside the answer columns, and the sums over them."""

from collections.abc import Sequence
from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_rayllm.checkpoint.documents import Totals, by_cause, cause_of

# Chunks hold these beside the answer. They are not published.
ROW, CACHED_TOKENS, DEDUPLICATED = "rayllm.row", "rayllm.cached_tokens", "rayllm.deduplicated"
INPUT_CUT = "rayllm.input_cut"
_BOOKKEEPING = pa.schema(
    {ROW: pa.int64(), CACHED_TOKENS: pa.int32(), DEDUPLICATED: pa.bool_(), INPUT_CUT: pa.bool_()}
)

ANSWERED_BY, BY_MODEL, BY_PROXY = "_answered_by", "model", "proxy"
"""The suffix of a column that only a step with a ``proxy`` has, and its values."""

# Outputs hold it and are compared with it, so it never changes.
CUT_OFF_UNASKED = (
    "The answer was cut off, and max_tokens is not set. Set it in sampling_params, or redo these rows with "
    "`rayllm retry --truncated-rows --max-tokens N`."
)


def with_bookkeeping(answers: pa.Schema) -> pa.Schema:
    return pa.schema([*answers, *_BOOKKEEPING])


def as_saved(answers: pa.Table, rows: Sequence[int]) -> pa.Table:
    """Answers that no engine gave in this run, as a chunk holds them."""
    extra = [pa.array(rows, pa.int64()), pa.repeat(0, len(rows)), *[pa.repeat(False, len(rows))] * 2]
    return pa.table([*answers.columns, *extra], schema=with_bookkeeping(answers.schema))


def without_errors(saved: pa.Table) -> pa.Table:
    return saved.filter(pc.is_null(saved[f"{saved.column_names[0]}_error"]))


def are_skipped(saved: pa.Table) -> pa.ChunkedArray:
    """A row that was not to be asked is null in every column, while any other has a count or an error."""
    name = saved.column_names[0]
    tokens, errors = saved[f"{name}_prompt_tokens"], saved[f"{name}_error"]
    return pc.and_(pc.and_(pc.is_null(tokens), pc.is_null(errors)), pc.is_null(saved[name]))


def are_by_proxy(saved: pa.Table) -> pa.ChunkedArray:
    if (name := saved.column_names[0] + ANSWERED_BY) not in saved.column_names:
        return pa.chunked_array([pa.repeat(False, saved.num_rows)])
    return pc.equal(saved[name], BY_PROXY).fill_null(False)


def worth_keeping(saved: pa.Table) -> pa.Table:
    """Without the error rows that another try may mend."""
    return saved.filter(pc.equal(saved[f"{saved.column_names[0]}_error"], CUT_OFF_UNASKED).fill_null(True))


def with_the_limit_chosen(answers: pa.Table) -> pa.Table:
    errors = answers[name := f"{answers.column_names[0]}_error"]
    others = pc.if_else(pc.equal(errors, CUT_OFF_UNASKED), None, errors)
    return answers.set_column(answers.column_names.index(name), name, others)


def without_a_chosen_limit(answers: pa.Table, limit: int | None) -> pa.Table:
    """For answers that were made when ``limit`` was chosen, or by a release that did not ask."""
    name = answers.column_names[0]
    is_at_the_limit = pc.greater_equal(answers[f"{name}_generated_tokens"], limit)
    errors = pc.if_else(pc.and_(are_cut_off(answers), is_at_the_limit), CUT_OFF_UNASKED, None)
    errors = pc.coalesce(answers[f"{name}_error"], errors)
    return answers.set_column(answers.column_names.index(f"{name}_error"), f"{name}_error", errors)


def count_cut_off_unasked(totals: Totals) -> int:
    columns = totals.columns.values() or [totals]
    return min(totals.failed, sum(one.errors.get(cause_of(CUT_OFF_UNASKED), 0) for one in columns))


def with_earlier_answers(saved: pa.Table, earlier: pa.Table) -> pa.Table:
    """``earlier`` stands in for the rows that have failed since, or have no answer yet."""
    if not earlier.num_rows:
        return saved
    earlier = earlier.filter(pc.invert(pc.is_in(earlier[ROW], without_errors(saved)[ROW].combine_chunks())))
    others = saved.filter(pc.invert(pc.is_in(saved[ROW], earlier[ROW].combine_chunks())))
    return pa.concat_tables([others, earlier]).sort_by(ROW)


def are_cut_off(saved: pa.Table) -> pa.ChunkedArray:
    """For each row, whether any of its choices ran out of tokens. Never null."""
    name = saved.column_names[0]
    is_cut = pc.equal(saved[f"{name}_finish_reason"], "length").fill_null(False)
    if f"{name}_choices" not in saved.column_names:
        return is_cut
    choices = saved[f"{name}_choices"]
    reasons = pc.struct_field(pc.list_flatten(choices), "finish_reason")
    rows = pc.list_parent_indices(choices).filter(pc.equal(reasons, "length"))
    return pc.or_(is_cut, pc.is_in(pa.array(range(saved.num_rows), pa.int64()), rows))


def are_empty(saved: pa.Table) -> pa.ChunkedArray:
    """Answers of white space at most, or exploded ones without items, with no error and no tool call."""
    name, is_empty = saved.column_names[0], pa.chunked_array([pa.repeat(False, saved.num_rows)])
    if saved[name].type == pa.string():
        is_empty = pc.equal(pc.utf8_trim_whitespace(saved[name]), "")
    if f"{name}_index" in saved.column_names:
        lacks_items = pc.and_(saved[f"{name}_index"].is_null(), saved[f"{name}_prompt_tokens"].is_valid())
        is_empty = pc.or_kleene(is_empty, lacks_items)
    for other in {f"{name}_error", f"{name}_tool_calls"}.intersection(saved.column_names):
        is_empty = pc.and_(is_empty, pc.is_null(saved[other]))
    return is_empty.fill_null(False)


def totals_of(saved: pa.Table) -> Totals:
    """Of answers with their bookkeeping columns."""
    name = saved.column_names[0]

    def total(column: pa.ChunkedArray) -> int:
        return int(pc.sum(column).as_py() or 0)

    errors = saved[f"{name}_error"].drop_null().to_pylist()
    return Totals(
        rows=saved.num_rows,
        failed=len(errors),
        truncated=total(are_cut_off(saved)),
        empty=total(are_empty(saved)),
        input_cut=total(saved[INPUT_CUT]),
        deduplicated=total(saved[DEDUPLICATED]),
        prompt_tokens=total(saved[f"{name}_prompt_tokens"]),
        generated_tokens=total(saved[f"{name}_generated_tokens"]),
        cached_tokens=total(saved[CACHED_TOKENS]),
        **by_cause(errors),
        skipped=total(are_skipped(saved)),
        by_proxy=total(are_by_proxy(saved)),
    )


def have_failed(columns: Sequence[pa.Table]) -> pa.ChunkedArray:
    """For each row, whether any of its columns has."""
    return reduce(pc.or_, (saved[f"{saved.column_names[0]}_error"].is_valid() for saved in columns))


def totals_side_by_side(columns: Sequence[pa.Table]) -> Totals:
    """Of ``output_columns`` that have all their rows."""
    whole = Totals.side_by_side({saved.column_names[0]: totals_of(saved) for saved in columns})
    whole.failed = pc.sum(have_failed(columns)).as_py() or 0
    whole.truncated = pc.sum(reduce(pc.or_, map(are_cut_off, columns))).as_py() or 0
    return whole
