"""What a chunk holds beside the answer columns, and the sums over them."""

from collections import Counter
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_rayllm.checkpoint.documents import Totals, cause_of, most_frequent

# Chunks hold these beside the answer. They are not published.
ROW, CACHED_TOKENS, DEDUPLICATED = "rayllm.row", "rayllm.cached_tokens", "rayllm.deduplicated"
_BOOKKEEPING = pa.schema({ROW: pa.int64(), CACHED_TOKENS: pa.int32(), DEDUPLICATED: pa.bool_()})


def with_bookkeeping(answers: pa.Schema) -> pa.Schema:
    return pa.schema([*answers, *_BOOKKEEPING])


def as_saved(answers: pa.Table, rows: Sequence[int]) -> pa.Table:
    """Answers that no engine gave in this run, as a chunk holds them."""
    extra = [pa.array(rows, pa.int64()), pa.repeat(0, len(rows)), pa.repeat(False, len(rows))]
    return pa.table([*answers.columns, *extra], schema=with_bookkeeping(answers.schema))


def without_errors(saved: pa.Table) -> pa.Table:
    return saved.filter(pc.is_null(saved[f"{saved.column_names[0]}_error"]))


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
        deduplicated=total(saved[DEDUPLICATED]),
        prompt_tokens=total(saved[f"{name}_prompt_tokens"]),
        generated_tokens=total(saved[f"{name}_generated_tokens"]),
        cached_tokens=total(saved[CACHED_TOKENS]),
        errors=most_frequent(Counter(map(cause_of, errors))),
    )
