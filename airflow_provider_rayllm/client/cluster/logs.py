"""Follows a log through an API that has no offsets: it can only return the last N lines."""

import zlib
from collections.abc import Callable

from pydantic import BaseModel, Field

_WINDOWS = (100, 1_000, 20_000)
_REMEMBERED_LINES = 30


class LogCursor(BaseModel, defer_build=True):
    """How far a log has been read. It holds checksums and no text, since it travels to the trigger."""

    lines_read: int = 0
    last_checksums: list[int] = Field(default_factory=list)

    def advance(self, tail: Callable[[int], str], *, has_ended: bool) -> list[str]:
        """The lines since the last call. If some are lost or may repeat, the first line says so."""
        notice = []
        for window in _WINDOWS:
            *lines, unfinished = tail(window).split("\n")
            is_whole = len(lines) + 1 < window
            if unfinished and has_ended:
                lines.append(unfinished)
            checksums = [zlib.crc32(line.encode()) for line in lines]
            starts = self._possible_starts(checksums)
            if is_whole and (self.lines_read in starts or not self.lines_read):
                starts = [self.lines_read]
            if is_whole or len(starts) == 1:
                break
        if not starts:
            notice = ["(Some lines of the job's log are left out here. The Ray dashboard has them.)"]
        elif len(starts) > 1:
            notice = ["(The job's log repeats itself, so some of the next lines may be shown twice.)"]
        start = starts[0] if starts else 0
        self.lines_read = len(lines) if is_whole else self.lines_read + len(lines) - start
        self.last_checksums = checksums[-_REMEMBERED_LINES:]
        return notice + lines[start:]

    def _possible_starts(self, checksums: list[int]) -> list[int]:
        """Each position that follows the lines that were read last."""
        size = len(self.last_checksums)
        ends = range(size, len(checksums) + 1) if size else ()
        return [end for end in ends if checksums[end - size : end] == self.last_checksums]
