"""What keeps memory bounded on any input. docs/input.md lists these."""

from airflow_provider_rayllm.errors import InputError

MAX_RECORD_BYTES = 64 * 2**20
MAX_RECORD_LINES = 500_000
MAX_RECORD_VALUES = 2_000_000
MAX_NESTING = 100
MAX_COLUMNS = 4096
MAX_LEADING_EMPTY_RECORDS = 100_000
# A compressed file is refused once it is past both.
MAX_EXPANSION = 1000
EXPANSION_CHECKED_FROM = 2**30

SLICE_BYTES = 64 * 2**20
HEAD_BYTES = 2**20

# Deeper or wider JSON values are kept as JSON text. Parquet readers refuse very deep schemas, and an
# object with this many keys uses them as data.
MAX_TYPED_DEPTH = 16
MAX_TYPED_KEYS = 256

TOO_DEEP = f"the record is nested more than {MAX_NESTING} levels deep, which is the limit."
TOO_MANY_VALUES = f"the record holds more than {MAX_RECORD_VALUES:,} values, which is the limit. Split it."


def record_too_large(path: str, line: int) -> InputError:
    return InputError(
        f"{path}, line {line}: the record is larger than {MAX_RECORD_BYTES // 2**20} MiB, which is "
        "the limit. Check the file's format, and name large images by path."
    )


def too_many_columns(where: str) -> InputError:
    return InputError(
        f"{where}: the input has more than {MAX_COLUMNS} columns, which is the limit. "
        "Drop some, or move them into one nested column."
    )


def no_columns(path: str) -> InputError:
    return InputError(
        f"{path} has no field in its first {MAX_LEADING_EMPTY_RECORDS:,} records, which is the limit. "
        'Each record must be an object such as {"prompt": "..."}.'
    )


def expands_too_much(path: str) -> InputError:
    return InputError(
        f"{path} expands to more than {MAX_EXPANSION} times its size, which is the limit. "
        "If it is real data, decompress it first."
    )
