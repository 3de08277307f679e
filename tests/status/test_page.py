import re
from html import unescape
from html.parser import HTMLParser

import pytest

from airflow_provider_rayllm.checkpoint.documents import Totals
from airflow_provider_rayllm.client.cli.main import main
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.status.report import formats
from airflow_provider_rayllm.status.report.chart import throughput_chart
from airflow_provider_rayllm.status.report.live import LivePage, TaskTry
from airflow_provider_rayllm.status.report.page import render_notice, render_report
from airflow_provider_rayllm.status.runs import Run
from airflow_provider_rayllm.status.summary import Summary
from tests.support.outputs import Attempt, write_questions
from tests.support.task_tries import run_try

MARKUP = '"></p><script>document.title="ran"</script><img src="x">{{ 7 * 7 }}'


@pytest.fixture
def output(tmp_path):
    return tmp_path / "replies"


def page_of(output, **options):
    return render_report(Storage(), str(output), **options)


def section(page, name):
    found = re.search(rf'<(section|dl|header) [^>]*id="{name}".*?</\1>', page, re.DOTALL)
    return found and " ".join(unescape(re.sub(r"<[^>]*>", " ", found[0])).split())


def cells(page):
    return re.findall(r'<i class="(\w+)" title="([^"]*)"', page)


def tags_of(page):
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(page)
    return tags


def test_the_command_writes_one_file_that_loads_nothing(tmp_path, output):
    Attempt(write_questions(tmp_path / "in", [""]), output).complete().record_run()
    file = tmp_path / "new folder" / "report.html"

    assert main(["report", str(output), "--html", str(file)]) == 0

    page = file.read_text()
    assert "4 rows done" in page
    assert {
        value for _, found in tags_of(page) for key, value in found.items() if key in ("src", "href")
    } == {"data:,", "#answers-all"}
    assert list(file.parent.iterdir()) == [file]


def test_no_file_is_written_for_a_path_without_an_output(tmp_path, output, capsys):
    assert main(["report", str(output), "--html", str(tmp_path / "report.html")]) == 1
    assert "No job has written to" in capsys.readouterr().err
    assert not (tmp_path / "report.html").exists()


def test_each_shard_is_drawn_in_its_state(tmp_path, output):
    attempt = Attempt(write_questions(tmp_path / "in", ["dt=1"]), output)
    attempt.answer("dt=1", [0]).fail_shard("dt=1", 1, "disk full").refresh("dt=1", running_shards=[2])
    assert [state for state, _ in cells(page_of(output))] == ["complete", "failed", "running", "waiting"]


def test_one_failure_among_thousands_of_shards_stays_in_sight_on_a_small_page(tmp_path, output):
    attempt = Attempt(write_questions(tmp_path / "in", [""], rows=2000), output)
    attempt.fail_shard("", 1234, "disk full").give_up("", "failed", "1 shard failed")

    page = page_of(output)

    assert [label for state, label in cells(page) if state == "failed"] == [
        "part-001230 to part-001234: 4 waiting, 1 failed"
    ]
    assert len(page) < 80_000


def test_among_many_partitions_the_failed_one_comes_first(tmp_path, output):
    names = [f"day={number:02d}" for number in range(18)]
    Attempt(write_questions(tmp_path / "in", names, rows=1), output).give_up("day=17", "failed", "no")
    text = section(page_of(output), "partitions")
    assert re.findall(r"day=\d+", text)[0] == "day=17"
    assert "1 failed, 17 waiting" in text


def test_errors_are_grouped_by_cause_each_with_a_whole_example(tmp_path, output):
    attempt = Attempt(write_questions(tmp_path / "in", [""], rows=6), output)
    attempt.answer("", [0, 1, 2], error_of=lambda question: f"{question} has 9000 tokens")
    attempt.fail_shard("", 3, "Cannot write /a/3").fail_shard("", 4, "Cannot write /a/4").fail_shard(
        "", 5, "died"
    )

    assert section(page_of(output), "errors") == (
        "Errors by cause 2 shards Cannot write /a/3 part-000003 part-000004 1 shard died part-000005 "
        "3 rows question 0 has 9000 tokens"
    )


@pytest.mark.parametrize("output_format", ["parquet", "jsonl", "openai"])
def test_a_report_that_is_a_file_holds_the_first_answers(tmp_path, output, output_format):
    attempt = Attempt(
        write_questions(tmp_path / "in", [""], 3), output, output_format=output_format, rows_per_shard=3
    )
    attempt.complete(error_of=lambda question: "no" if question.endswith("0") else None)
    assert re.findall(r"echo: question \d", section(page_of(output), "answers")) == [
        "echo: question 1",
        "echo: question 2",
    ]


def test_a_damaged_file_costs_the_page_only_its_rows(tmp_path, output):
    Attempt(write_questions(tmp_path / "in", [""], rows=1), output).complete()
    next(output.glob("*.parquet")).write_text("cut off")
    page = page_of(output)
    assert "1 row done" in page
    assert "cannot be read" in section(page, "answers")


def test_prompts_answers_errors_and_names_stay_text(tmp_path, output):
    partition = 'tag="><img src=x>'
    questions = write_questions(tmp_path / "in", [partition], [MARKUP, "bad", "lost"])
    attempt = Attempt(questions, output, model=MARKUP, template="<img src=x> {input}")
    attempt.answer(partition, [0, 1], error_of=lambda question: MARKUP if question == "bad" else None)
    attempt.fail_shard(partition, 2, MARKUP).give_up(partition, "failed", MARKUP)
    attempt.record_run(limited_by=MARKUP, advice=MARKUP, seconds_by_phase={MARKUP: 1})

    page = page_of(output)

    assert [tag for tag, _ in tags_of(page) if tag in ("script", "img")] == ["script"]
    assert all(MARKUP in section(page, name) for name in ("lead", "answers", "errors", "failed-rows", "time"))


def test_cost_sums_every_attempt_at_its_own_price(tmp_path, output):
    questions = write_questions(tmp_path / "in", [""])
    Attempt(questions, output).give_up("", "stopped").record_run(gpu_hour_price=2, gpu_seconds=3600)
    Attempt(questions, output).complete().record_run(gpu_hour_price=4, gpu_seconds=1800)

    assert "GPU-hours 1.5 over 2 attempts Cost 4.00" in section(page_of(output), "figures")
    assert "Cost 15.00" in section(page_of(output, gpu_hour_price=10), "figures")


def test_there_is_no_cost_without_a_price(tmp_path, output):
    Attempt(write_questions(tmp_path / "in", [""], 1), output).complete().record_run(gpu_seconds=60)
    assert "Cost" not in section(page_of(output), "figures")


def chart_of(timeline):
    return throughput_chart(Run(started_at=0, summary=Summary(output_path="o"), model="m", timeline=timeline))


def test_the_chart_shows_the_rate_between_readings():
    chart = chart_of([(10, 0, 0), (20, 200, 0), (20, 200, 0), (40, 400, 0)])
    assert (chart.top, chart.seconds) == (20, 40)
    assert chart.points == "0.00,100.00 25.00,100.00 25.00,0.00 50.00,0.00 50.00,50.00 100.00,50.00"


@pytest.mark.parametrize("timeline", [[], [(0, 0, 0)], [(5, 0, 0)]])
def test_there_is_no_chart_before_the_first_row(timeline):
    assert chart_of(timeline) is None


def test_a_share_is_never_rounded_to_all_or_nothing():
    assert [formats.percent(part, 1000) for part in (0, 1, 999, 1000)] == ["0%", "<1%", "99%", "100%"]


def test_durations_read_naturally():
    shown = [formats.duration(seconds) for seconds in (0, 2.54, 59.7, 125, 3600, 200_000)]
    assert shown == ["0 s", "2.5 s", "1 min", "2 min 5 s", "1 h", "2 d 7 h"]


def test_rows_that_are_saved_but_in_no_file_do_not_count_as_written(tmp_path, output):
    attempt = Attempt(write_questions(tmp_path / "in", [""]), output).answer("", [0])
    attempt.fail_shard("", 1, "Cannot write /a/1").give_up("", "failed", totals=Totals(rows=4))

    page = page_of(output)

    assert "1 shard failed; 25% of 4 rows written" in section(page, "lead")
    assert "Rows written 1 of 4; 3 more are saved" in section(page, "figures")
    assert "100%" not in page.partition("<main")[2].partition('id="spread"')[0]


def test_a_failed_partition_has_no_green_cell(tmp_path, output):
    attempt = Attempt(write_questions(tmp_path / "in", [""], rows=2), output)
    page = page_of(attempt.answer("", error_of=lambda _: "no").give_up("", "failed", "why").spec.output_path)
    assert [state for state, _ in cells(page)] == ["unpublished", "unpublished"]
    assert "2 of 2 rows failed, too many to publish" in section(page, "lead")


def test_answers_that_were_cut_off_are_no_errors(job):
    job.write(3)
    job.succeed(sampling_params={"max_tokens": 1})
    page = page_of(job.output)
    assert "Rows with an error 0 0% of all Answers cut off 3" in section(page, "figures")
    assert (section(page, "errors"), section(page, "failed-rows")) == (None, None)


@pytest.mark.parametrize(("phase", "is_said"), [("waiting for resources", True), ("generating", False)])
def test_the_wait_for_resources_is_mentioned_only_while_it_lasts(tmp_path, output, phase, is_said):
    Attempt(write_questions(tmp_path / "in", [""]), output).record_run(
        phase=phase, limited_by="waiting for resources", warnings=["Waiting for resources. It needs 1 GPU."]
    )
    page = page_of(output)
    assert ("waiting for resources" in section(page, "lead"), "It needs 1 GPU" in page) == (is_said, is_said)
    assert "Limited by" not in page


NO_ROOM = {"error": "The cluster had no room for a worker in 900 s.", "error_code": "no_room"}
LONG_AGO, LATER = {"started_at": 1, "ended_at": 2}, {"started_at": 4e9, "ended_at": 4e9}


@pytest.mark.parametrize("older", ["complete", "failed"])
@pytest.mark.parametrize(
    ("this_try", "lead"),
    [
        (TaskTry("failed", error="No column 'q'.", **LATER), "failed The task failed No column 'q'."),
        (TaskTry("failed", **LATER), "failed The task failed The task left no cause."),
        (TaskTry("up_for_retry", **NO_ROOM, **LATER), "failed The cluster had no room, and Airflow will"),
        (TaskTry("deferred", **LATER), "running The job is starting"),
        (TaskTry("queued", **NO_ROOM, **LATER), "waiting The task is queued"),
    ],
)
def test_a_tasks_page_leads_with_this_try_and_never_with_an_older_run(
    tmp_path, output, older, this_try, lead
):
    attempt = Attempt(write_questions(tmp_path / "in", [""], 1), output)
    attempt.complete() if older == "complete" else attempt.give_up("", "failed", "an older cause")

    page = page_of(output, live=LivePage("answer", this_try=this_try))

    assert section(page, "lead").startswith(lead)
    assert "older cause" not in section(page, "lead")
    assert section(page, "output").startswith("The output, as earlier runs left it")
    assert 'class="card succeeded"' not in page


def test_a_task_that_failed_before_anything_was_written_shows_its_error():
    live = LivePage("answer", this_try=TaskTry("failed", error=f"There is no input at {MARKUP}."))
    page = render_notice("Nothing is written", "", live)
    assert section(page, "lead").startswith(
        f"failed The task failed There is no input at {MARKUP}. What to do"
    )


def test_the_retry_for_changed_input_is_kept_to_the_partition_that_was_refused(job):
    for day in (1, 2):
        job.write(2, f"dt={day}/a.jsonl")
    job.succeed()
    (job.input / "dt=2/a.jsonl").unlink()
    job.write(3, "dt=2/b.jsonl", first=2)
    assert f"rayllm retry {job.output} --overwrite --shard dt=2 " in section(
        page_of(job.output, live=run_try(job.settings())), "lead"
    )


def test_a_failed_task_whose_output_was_repaired_since_says_what_is_left_to_do(tmp_path, output):
    Attempt(write_questions(tmp_path / "in", [""], 1), output).complete()
    page = page_of(output, live=LivePage("answer", this_try=TaskTry("failed", **NO_ROOM, **LONG_AGO)))
    assert "has been repaired since" in section(page, "lead")
    assert 'id="clear" type="button" class="primary"' in page
