"""When reports are sent, what span they cover, and that each is sent once."""

import datetime
import itertools
import json
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from mlflow_gradhealth.reports.cron import Cron, time_zone
from mlflow_gradhealth.reports.scheduler import Scheduler
from tests.reports.support import configure, sent, webhook
from tests.store.support import DAY, make_run
from tests.support import gradhealth

SPAN = {"name": "span", "sql": "SELECT :since AS since, :until AS until", "schedule": "0 7 * * *", "formats": ["json"]}
SPAN["destinations"] = [{"folder": "out"}]
NEW_YEAR = "0 0 1 1 *"


def at(text):
    return datetime.datetime.fromisoformat(f"{text}Z").timestamp()


def due(reports, now, **options):
    """As a new process would, so that only the store remembers."""
    return list(Scheduler(lambda: now).send_due(reports, **options))


def spans(folder="out"):
    return [(row["since"], row["until"]) for (row,) in sent(folder)]


def wait_until(condition):
    deadline = time.monotonic() + 240
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return met


@pytest.mark.parametrize("zone", ["Europe/Berlin", "America/New_York", "Australia/Lord_Howe", "America/Santiago"])
@pytest.mark.parametrize("expression", ["30 2 * * *", "30 1 * * *", "0 0 * * *", "45 23 * * *"])
def test_a_daily_report_comes_once_on_each_day_of_the_year(zone, expression):
    cron, times = Cron.parse(expression, time_zone(zone)), [at("2026-01-01T12:00")]
    for _ in range(365):
        times.append(cron.after(times[-1] + 20))  # a scheduler is always a little late
    days = [datetime.datetime.fromtimestamp(when, cron.zone).toordinal() for when in times[1:]]
    assert days == list(range(days[0], days[0] + 365))


def test_around_the_repeated_hour():
    berlin = time_zone("Europe/Berlin")
    assert Cron.parse("30 2 * * *", berlin).after(at("2026-10-25T01:10")) == at("2026-10-26T01:30")
    assert Cron.parse("30 2 * * *", berlin).after(at("2026-03-29T00:00")) == at("2026-03-29T01:00")
    hourly = Cron.parse("@hourly", berlin)
    assert [hourly.after(at("2026-10-24T23:00") + 3600 * n) - at("2026-10-25T00:00") for n in range(3)] == [
        0,
        3600,
        7200,
    ]
    assert Cron.parse("0 7 * * Sat-Sun", berlin).after(at("2026-10-24T12:00")) == at("2026-10-25T06:00")


def test_spans_join_up_and_one_catch_up_covers_downtime(store):
    reports = configure(SPAN)
    looks = ["01T12:00", "01T12:01", "02T06:59", "02T07:01", "02T07:02", "09T15:00", "09T15:01", "10T07:00"]
    told = [len(due(reports, at(f"2026-01-{look}"))) for look in looks]
    assert told == [1, 0, 0, 1, 0, 1, 0, 1]
    ends = [at(f"2026-01-{look}") for look in itertools.compress(looks, told)]
    assert spans() == list(itertools.pairwise([0, *ends]))


def test_a_clock_that_is_put_right_neither_doubles_nor_silences(store):
    reports = configure(SPAN)
    looks = ["2026-01-02T07:00", "2026-01-02T06:30", "2026-01-02T07:00", "2036-01-01T00:00", "2026-01-03T07:00"]
    assert [len(due(reports, at(look))) for look in looks] == [1, 0, 0, 1, 1]


def test_a_failed_delivery_is_retried_alone_and_loses_nothing(store):
    Path("blocked").write_text("a file, where a folder should be")
    broken = SPAN | {"name": "broken", "sql": "SELECT nothing", "destinations": [{"folder": "never"}]}
    reports = configure(broken, SPAN | {"destinations": [{"folder": "blocked"}, {"folder": "out"}]})
    start = at("2026-01-01T12:00")
    assert sorted(outcome.failed for outcome in due(reports, start)) == [False, True, True]
    assert [len(due(reports[1:], start + wait, patient=True)) for wait in (59, 60, 179, 180)] == [0, 1, 0, 1]
    due(reports, start + DAY)
    Path("blocked").unlink()
    assert [outcome.failed for outcome in due(reports, start + DAY + 1)] == [True, False]
    assert spans() == [(0, start), (start, start + DAY)] and spans("blocked") == [(0, start + DAY + 1)]


def test_due_and_list_show_a_failure_until_it_is_over(store):
    def listed():
        return json.loads(gradhealth("report", "list", "--format", "json").stdout)[0]

    with webhook() as hook:
        # This one answers only when the other has its report, so it must not hold that one up.
        hook.status, hook.before = 503, lambda: wait_until(sent)
        destinations = [{"notify": hook.url}, {"folder": "out"}]
        configure(SPAN | {"schedule": NEW_YEAR, "timezone": "Asia/Tokyo", "destinations": destinations})
        assert listed()["last"] is None and "due now" in gradhealth("report", "list").stdout
        result = gradhealth("report", "due")
        assert result.exit_code == 2 and "503" in result.stderr and "503" in listed()["error"]
        hook.status = 200
        assert gradhealth("report", "due").exit_code == 0
        assert gradhealth("report", "due").output == ""
    assert len(hook.posts) == len(sent()) == 1
    assert listed()["error"] is None and listed()["last"] and listed()["next"].endswith("-01-01T00:00:00+09:00")


def test_the_digest_tells_of_a_run_once(store):
    reports = configure({name: value for name, value in SPAN.items() if name != "sql"} | {"builtin": "digest"})
    make_run("yesterday", age=1.5 * DAY, nan_at=15)
    due(reports, time.time() - DAY)
    make_run("killed today", nan_at=15, ended=False)
    due(reports, time.time())
    due(reports, time.time() + DAY)
    assert [[row["run_name"] for row in rows] for rows in sent()] == [["yesterday"], ["killed today"]]


def test_a_span_that_could_not_be_synced_is_covered_again(store, proxy):
    reports, start = configure(SPAN | {"formats": ["json", "markdown"]}), time.time()
    due(reports, start)
    proxy.down()
    assert [outcome.failed for outcome in due(reports, start + DAY)] == [True, False]
    assert "may be out of date" in max(Path("out").glob("*.md")).read_text()
    proxy.up()
    due(reports, start + 2 * DAY)
    assert spans() == [(0, start), (start, start + DAY), (start, start + 2 * DAY)]


def test_running_by_hand_moves_the_span_and_printing_does_not(store):
    reports = configure(SPAN)
    due(reports, start := time.time() - 2 * DAY)
    for _ in range(2):
        assert json.loads(gradhealth("report", "run", "span", "--format", "json").stdout)[0]["since"] == start
    gradhealth("report", "run", "span")
    due(configure(SPAN | {"destinations": [{"folder": "out"}, {"folder": "new"}]}), time.time() + 5)
    (_, first), (second, third), (fourth, _) = spans()
    assert (first, third) == (second, fourth) and spans("new") == spans()[2:]


def start(*arguments):
    command = [sys.executable, "-m", "mlflow_gradhealth", "report", *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def test_two_schedulers_send_one_report(store_uri):
    """The first to deliver is kept waiting until the other has given up, so they do compete."""
    with webhook() as hook:
        configure(SPAN | {"schedule": NEW_YEAR, "destinations": [{"notify": hook.url}]})
        rivals = [start("due"), start("due")]
        hook.before = lambda: wait_until(lambda: any(rival.poll() is not None for rival in rivals))
        outputs = sorted(rival.communicate(timeout=300)[0] for rival in rivals)
    assert "another scheduler is sending it" in outputs[0] + outputs[1] and len(hook.posts) == 1
    assert [rival.returncode for rival in rivals] == [0, 0] and gradhealth("report", "due").output == ""


def test_a_scheduler_that_was_slower_to_sync_does_not_send_again(store, monkeypatch):
    reports, slower = configure(SPAN), Scheduler(lambda: 1e9 + 5)
    sync = slower.sync
    monkeypatch.setattr(slower, "sync", lambda chosen: due(reports, 1e9) and sync(chosen))
    assert list(slower.send_due(reports)) == [] and len(sent()) == 1


def test_a_killed_scheduler_leaves_its_report_to_the_next(store):
    reached = threading.Event()
    with webhook() as hook:
        configure(SPAN | {"schedule": NEW_YEAR, "destinations": [{"notify": hook.url}]})
        doomed = start("due")
        hook.before = lambda: (doomed.kill(), reached.set())
        doomed.communicate(timeout=300)
        assert reached.wait(60) and doomed.returncode == -signal.SIGKILL
        assert wait_until(lambda: "sent 1 row" in gradhealth("report", "due").output)


def test_serve_follows_the_clock_and_the_file(store, monkeypatch):
    """On a clock of our own, which moves only while the command sleeps."""
    from mlflow_gradhealth.cli import reporting

    class Clock:
        now = at("2026-01-01T06:58:10")
        time = monotonic = staticmethod(lambda: Clock.now)
        strftime = staticmethod(lambda _: "")

        @staticmethod
        def sleep(seconds):
            Clock.now += seconds
            if events and Clock.now >= at(f"2026-01-01T{events[0][0]}"):
                events.pop(0)[1]()

    events = [
        ("06:58:20", lambda: Path("gradhealth-reports.yaml").write_text("reports: 3")),
        ("07:00:20", lambda: configure(SPAN | {"schedule": "2 7 * * *"})),
        ("07:03:00", lambda: signal.raise_signal(signal.SIGTERM)),
    ]
    configure(SPAN)
    monkeypatch.setattr(reporting, "time", Clock)
    monkeypatch.setattr(reporting, "Scheduler", lambda: Scheduler(Clock.time))
    handlers = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)]
    result = gradhealth("report", "serve")
    assert result.exit_code == 0 and result.stderr.count("The reports stay as they were") == 1
    assert [until for _, until in spans()] == [at(f"2026-01-01T{when}") for when in ("06:58:10", "07:00", "07:02")]
    assert handlers == [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)]
