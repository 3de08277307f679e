import random

import pytest

from airflow_provider_rayllm.client.cluster.logs import LogCursor


class Log:
    def __init__(self):
        self.text, self.lines_fetched, self.cursor = "", 0, LogCursor()

    def write(self, lines):
        self.text += "".join(f"{line}\n" for line in lines)
        return list(lines)

    def tail(self, count):
        lines = self.text.splitlines(keepends=True)[-count:]
        self.lines_fetched += len(lines)
        return "".join(lines)

    def read(self, has_ended=False):
        return self.cursor.advance(self.tail, has_ended=has_ended)


@pytest.mark.parametrize("variety", [1, 3, 10**9])
def test_each_line_is_read_once_in_bursts_of_any_size_and_however_lines_repeat(variety):
    chance, log = random.Random(variety), Log()
    for size in [0, 1, 5, 98, 99, 100, 0, 250, 1, 1200, 0, 7]:
        written = log.write([f"line {chance.randrange(variety)}" for _ in range(size)])
        assert log.read() == written


def test_a_long_log_is_not_fetched_again():
    log = Log()
    log.write([f"old {n}" for n in range(5000)])
    log.read()
    log.lines_fetched = 0
    written = log.write(["new"])
    assert log.read() == written
    assert log.lines_fetched == 100


def test_a_half_written_line_waits_for_its_end_or_for_that_of_the_job():
    log = Log()
    log.text = "one\ntw"
    assert log.read() == ["one"]
    log.text += "o\nthr"
    assert log.read() == ["two"]
    assert log.read(has_ended=True) == ["thr"]
    assert log.read(has_ended=True) == []


def test_a_burst_too_large_to_fetch_is_announced_and_reading_goes_on():
    log = Log()
    log.write(["first"])
    log.read()
    burst = log.write([f"line {n}" for n in range(25_000)])
    notice, *lines = log.read()
    assert "left out" in notice
    assert lines == burst[-len(lines) :]
    written = log.write(["after"])
    assert log.read() == written
