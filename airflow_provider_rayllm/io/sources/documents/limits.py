"""What one document may cost. docs/workloads/documents.md lists these."""

from airflow_provider_rayllm.errors import RowError

FILE_BYTES = 512 * 2**20
UNPACKED_BYTES = 128 * 2**20
XML_TAGS = 8_000_000
CHARACTERS = 64_000_000
IMAGE_BYTES = 2**30
PAGES = 10_000
PIXELS = 150_000_000
MEMORY_BYTES = 2 * 2**30
SECONDS, SECONDS_A_PAGE = 60, 2


def exceeded(what: str) -> RowError:
    return RowError(f"it {what}, which is the limit. Split it, or take it out of the input.")
