"""Schedule arithmetic and the scheduler's rules, with a given clock."""

import calendar
import json
from datetime import datetime, timedelta
from itertools import islice, takewhile
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tidegate.basics.errors import Invalid
from tidegate.model import affected, changes
from tidegate.model.catalog import Catalog
from tidegate.model.catalog_fold import evolve
from tidegate.project import conversion, project_file
from tidegate.project.definitions import Schedule
from tidegate.project.schedules.preview import PreviewRequest, preview
from tidegate.project.schedules.timetable import Timetable
from tidegate.replies import Preview
from tidegate_scheduler.agenda import Agenda
from tidegate_scheduler.decisions import MISSED, OVERLAP, Tick, decide

CASES = json.loads(Path(__file__).with_name("cron_cases.json").read_text())
at = datetime.fromisoformat
MINUTE = timedelta(minutes=1)
NOW = at("2026-01-01T00:00:00Z")


def shown(**keys):
    return Preview(*preview(conversion.convert(keys, PreviewRequest), "UTC", NOW))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["why"][:40])
def test_known_cron_cases(case):
    keys = {key: case[key] for key in ("cron", "timezone", "after")}
    for language in ("en", "de"):
        assert shown(**keys, count=len(case["next"]), language=language).next == case["next"]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"cron": "5-5 3 * * *"}, ["01-01T03:05", "01-02T03:05"]),
        ({"cron": "0 0 LW * ?"}, ["01-30T00:00", "02-27T00:00", "03-31T00:00"]),
        ({"cron": "0 0 ? * SAT-SUN"}, ["01-03T00:00", "01-04T00:00", "01-10T00:00"]),
        ({"cron": "0 0 */2 * 1"}, ["01-05T00:00", "01-19T00:00", "02-09T00:00"]),
        ({"cron": "0 0 31 2 5"}, ["02-06T00:00"]),
        ({"cron": " @DAILY || 0 0 * * 5 ||"}, ["01-02T00:00", "01-03T00:00"]),
        (
            {"times": " MONTAG = 9:00, 12:30 | friday=9:00 |"},
            ["01-02T09:00", "01-05T09:00", "01-05T12:30"],
        ),
        ({"times": "erstertagimmonat=09:00|lastdayofmonth=23:59"}, ["01-01T09:00", "01-31T23:59"]),
        ({"times": "ersterwochentagimmonat=08:00"}, ["01-01T08:00", "02-02T08:00", "03-02T08:00"]),
        ({"every": "45m"}, ["01-01T00:45", "01-01T01:30"]),
        ({"every": "1s", "skip_hours": [0, 1, 2]}, ["01-01T03:00"]),
        ({"every": "24h", "skip_days": ["saturday", "Sonntag"]}, ["01-02T00:00", "01-05T00:00"]),
        ({"every": "7d", "next_run": "2026-02-01T10:00"}, ["02-01T10:00", "02-08T10:00"]),
        ({"cron": "@daily", "next_run": "2026-02-01T10:00"}, ["02-01T10:00", "02-02T00:00"]),
    ],
    ids=str,
)
def test_instants(keys, expected):
    assert shown(**keys, count=len(expected)).next == [f"2026-{t}:00+00:00" for t in expected]


def test_whole_days_keep_the_clock_time_and_other_intervals_real_time():
    keys = {"timezone": "Europe/Berlin", "next_run": "2026-03-28T02:30", "count": 3}
    assert [t[8:] for t in shown(every="24h", **keys).next] == [
        *("28T02:30:00+01:00", "29T03:00:00+02:00", "30T02:30:00+02:00")
    ]
    assert shown(every="12h", **keys).next[2] == "2026-03-29T03:30:00+02:00"


@pytest.mark.parametrize(
    ("keys", "english", "german"),
    [
        ({"every": "90m"}, "Every 90 minutes (UTC)", "Alle 90 Minuten (UTC)"),
        (
            {"times": "monday=9:00|letztertagimmonat=23:59", "skip_days": ["sunday"]},
            "On Monday at 09:00; on the last day of the month at 23:59; not on Sunday (UTC)",
            "Am Montag um 09:00; am letzten Tag des Monats um 23:59; nicht am Sonntag (UTC)",
        ),
        ({"cron": "@daily"}, "At 00:00 (UTC)", "Um 00:00 (UTC)"),
    ],
)
def test_sentences(keys, english, german):
    assert [shown(**keys, language=lang).description for lang in ("en", "de")] == [english, german]


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ('cron = "0 5 31 6 *"', 'schedule.cron: in "0 5 31 6 *": that date never comes'),
        ('cron = "@daily||0 0 30 2 *"', "never comes"),
        ('cron = "0 0 10 * * 1"', "dialects disagree"),
        ('cron = "0 10 * *"', "five fields"),
        ('cron = "60 * * * *"', 'minute "60" is not from 0 to 59'),
        ('cron = "R * * * *"', 'minute "r"'),
        ('cron = "*/0 * * * *"', "step of 0"),
        ('cron = "*/90 * * * *"', "use `every`"),
        ('cron = "0 22-2 * * *"', "write 22-23,0-2"),
        ('cron = "0 0 * * MON#6"', "1 to 5"),
        ('cron = "@reboot"', "shorthands"),
        ('times = "Mondtag=9:00"', 'did you mean "montag"?'),
        ('times = "monday=24:00"', '"24:00" is not a time'),
        ('times = "monday"', "is not a time"),
        ('every = "500ms"', "schedule.every: must be at least 1s"),
        ('every = "1h", timezone = "Berlin"', 'schedule.timezone: "Berlin" is not a time zone'),
        ('every = "1h", skip_hours = [24]', "skip_hours[0]: 24 is not between 0 and 23"),
        ('every = "1h", skip_days = ["caturday"]', 'did you mean "saturday"?'),
        ('cron = "0 3 * * *", skip_hours = [3]', "leave no time"),
        ('times = "monday=9:00", skip_days = ["Montag"]', "leave no time"),
        ('every = "1h", cron = "@daily"', "exactly one of"),
    ],
)
def test_a_wrong_schedule_is_refused_by_its_part(schedule, message):
    with pytest.raises(Invalid) as refused:
        project_file.parse(
            f'[flows.a]\nsteps = [{{ python = "a:b" }}]\nschedule = {{ {schedule} }}'
        )
    assert message in str(refused.value)


@given(st.lists(st.text("0157*/-,?#LWmon@|", max_size=5), min_size=4, max_size=6))
def test_any_text_is_a_schedule_or_a_named_fault(fields):
    try:
        assert len(shown(cron=" ".join(fields), count=2).next) == 2
    except Invalid as refused:
        assert refused.faults[0].path == "cron"


# Whole-hour, half-hour and midnight shifts, forwards and back.
CHANGES = [
    ("Europe/Berlin", "2024-03-31T01:00Z"),
    ("Europe/Berlin", "2024-10-27T01:00Z"),
    ("Australia/Lord_Howe", "2024-04-06T15:00Z"),
    ("Australia/Lord_Howe", "2024-10-05T15:30Z"),
    ("America/Santiago", "2024-04-07T03:00Z"),
    ("America/Santiago", "2024-09-08T04:00Z"),
    ("America/Havana", "2024-11-03T05:00Z"),
    ("America/Nuuk", "2024-03-31T01:00Z"),
]


def field(values, most):
    """A cron field, and the numbers that it stands for."""
    listed = st.sets(st.sampled_from(values), min_size=1).map(lambda s: (",".join(map(str, s)), s))
    stepped = st.sampled_from([1, 2, 15]).map(lambda n: (f"*/{n}", set(range(0, most + 1, n))))
    return listed | stepped


def walk(zone, minutes, hours, real_time, start, end):
    """Watches the wall clock minute by minute, as Debian's cron does."""
    instant, reached = start, start.astimezone(zone).replace(tzinfo=None)
    while (instant := instant + MINUTE) <= end:
        clock = instant.astimezone(zone).replace(tzinfo=None)
        new = [reached + n * MINUTE for n in range(1, (clock - reached) // MINUTE + 1)]
        if any(t.minute in minutes and t.hour in hours for t in ([clock] if real_time else new)):
            yield instant
        reached = max(reached, clock)


@settings(max_examples=150)
@given(
    st.sampled_from(CHANGES),
    field([0, 15, 30, 45, 59], 59),
    field([0, 1, 2, 3, 23], 23),
    st.integers(-7200, 7200),
)
def test_cron_agrees_with_a_plain_walk_around_clock_changes(change, minute, hour, seconds):
    zone, moment = ZoneInfo(change[0]), at(change[1])
    start, end = moment - timedelta(hours=26), moment + timedelta(hours=26)
    assert start.astimezone(zone).utcoffset() != end.astimezone(zone).utcoffset()
    table = Timetable(Schedule(cron=f"{minute[0]} {hour[0]} * * *"), change[0], NOW)
    expected = list(walk(zone, minute[1], hour[1], "*" in minute[0] + hour[0], start, end))
    for after in (start, moment + timedelta(seconds=seconds)):
        found = list(
            takewhile(lambda instant: instant <= end, table.following(after.astimezone(zone)))
        )
        assert found == [instant for instant in expected if instant > after]


def _month_end(day):
    return calendar.monthrange(day.year, day.month)[1]


DAYS = {
    "*": lambda d: True,
    "*/3": lambda d: d.day % 3 == 1,
    "13,31": lambda d: d.day in (13, 31),
    "L,1": lambda d: d.day in (1, _month_end(d)),
    "LW": lambda d: (
        d.weekday() < 5
        and (d.day == _month_end(d) or (d.weekday() == 4 and d.day + 2 >= _month_end(d)))
    ),
}
WEEKDAYS = {
    "?": lambda d: True,
    "*/2": lambda d: d.isoweekday() % 7 % 2 == 0,
    "fri-mon": lambda d: d.weekday() in (4, 5, 6, 0),
    "5L": lambda d: d.weekday() == 4 and d.day + 7 > _month_end(d),
    "7#5,tue": lambda d: (d.weekday() == 6 and d.day > 28) or d.weekday() == 1,
}


@pytest.mark.parametrize("day", DAYS)
def test_dates_agree_with_a_plain_walk(day):
    days = [NOW + timedelta(days=n) for n in range(1, 1100)]
    for weekday, on_weekday in WEEKDAYS.items():
        combine = all if day[0] == "*" or weekday[0] in "*?" else any
        table = Timetable(Schedule(cron=f"0 0 {day} * {weekday}"), "UTC", NOW)
        expected = [d for d in days if combine((DAYS[day](d), on_weekday(d)))]
        assert list(table.between(days[0], days[-1])) == expected, weekday


@given(
    st.sampled_from(CHANGES),
    st.sampled_from(["7m", "90m", "24h", "2d"]),
    st.integers(-3000, 3000),
    st.sets(st.integers(0, 3)),
    st.integers(0, 10**5),
)
def test_an_interval_moves_forward_and_gives_one_sequence_from_any_point(
    change, every, shift, skip, later
):
    anchor = at(change[1]) + shift * MINUTE - timedelta(days=2)
    plain = Timetable(Schedule(every=every), change[0], anchor)
    table = Timetable(
        Schedule(every=every, skip_hours=list(skip), next_run=anchor.isoformat()), change[0], anchor
    )
    end, after = anchor + timedelta(days=6), anchor + timedelta(seconds=later)
    every_tick = list(plain.between(anchor, end))
    assert every_tick == sorted(set(every_tick))
    expected = [t for t in every_tick if t > after and t.astimezone(table.zone).hour not in skip]
    assert list(takewhile(lambda instant: instant <= end, table.following(after))) == expected


def test_the_thousandth_tick_has_not_drifted():
    table = Timetable(Schedule(every="45m"), "Europe/Berlin", NOW)
    assert list(islice(table.following(NOW), 1000))[-1] == NOW + 45_000 * MINUTE


def test_applying_again_every_day_never_moves_a_weekly_run():
    catalog, due = Catalog(), set()
    for day in range(6):
        toml = f'[flows.a]\nsteps = [{{ python = "a:v{day}" }}]\nschedule.every = "7d"'
        now, backlog = NOW + timedelta(days=day), affected.QueueState(0, {}, {})
        event = changes.decide(
            catalog, project_file.parse(toml), backlog, now, force=False, discard_waiting=False
        )
        catalog = evolve(catalog, event, day + 1)
        due.add(catalog.timetable(catalog.flows["a"]).next(now))
    assert due == {NOW + timedelta(days=7)}


def test_what_becomes_of_a_weekends_ticks():
    table = Timetable(Schedule(cron="*/15 * * * *"), "UTC", NOW)
    friday, monday, last = at("2026-01-02T18:00Z"), at("2026-01-05T09:05Z"), at("2026-01-05T09:00Z")
    assert decide(table, "once", friday, monday, monday, False) == [Tick(last, 252)]
    assert table.next(last) == at("2026-01-05T09:15Z")
    assert decide(table, "skip", friday, monday, monday, False) == [Tick(last, 252, MISSED)]
    assert decide(table, "skip", friday, last, friday, False)[1:] == [Tick(last)]
    every = decide(table, "all", friday, monday, monday, False)
    assert [tick.due_at for tick in every] == list(table.between(friday + MINUTE, monday))


def test_catching_up_is_bounded():
    table, later = Timetable(Schedule(every="1s"), "UTC", NOW), NOW + timedelta(hours=1)
    first, *rest = decide(table, "all", NOW, later, later, False)
    assert (first.ticks, first.skipped_because, len(rest), rest[-1].due_at) == (
        2600,
        MISSED,
        1000,
        later,
    )
    year = NOW + timedelta(days=365)
    (tick,) = decide(table, "once", NOW, year, year, False)
    assert (tick.ticks, tick.through) == (100_000, year)


def test_a_restart_in_the_repeated_hour_or_an_early_timer_fires_nothing():
    table = Timetable(Schedule(cron="30 2 * * *"), "Europe/Berlin", NOW)
    ran, restart = at("2026-10-25T02:30+02:00"), at("2026-10-25T02:10+01:00")
    assert decide(table, "once", ran, at("2026-10-25T23:59+01:00"), restart, False) == []
    due = at("2026-10-26T02:30+01:00")
    assert decide(table, "once", ran, due - timedelta(seconds=0.1), restart, False) == []
    assert decide(table, "once", ran, due, restart, True) == [Tick(due, 1, OVERLAP)]


def test_the_agenda_gives_each_key_once_at_its_latest_time():
    agenda = Agenda()
    agenda.put("a", 5), agenda.put("b", 7), agenda.put("a", 9)
    assert [agenda.take_due(now) for now in (6, 7, 7, 9, 99)] == [None, "b", None, "a", None]


PLAN = """plan = "p"
[plans.p]
min_interval = "15m"
max_runtime = "10m"
url_triggers = false
flow_plus = 1
advanced_schedules = %s
[flows.b]
steps = [{ python = "a:b" }]
plus = true
schedule.every = "1s"
max_runtime = "5h"
[flows.a]
steps = [{ python = "a:b" }]
"""


@pytest.mark.parametrize(
    ("advanced", "line", "message"),
    [
        ("false", 'schedule.every = "1h"', None),
        ("false", 'schedule.every = "45m"', "allows only every"),
        ("false", 'schedule.cron = "@daily"', "allows only every"),
        ("true", 'schedule.every = "10m"', "min_interval"),
        ("true", 'schedule.cron = "0 9 * * *||5 9 * * 1"', "min_interval"),
        ("true", 'schedule.times = "monday=23:55|tuesday=0:05"', "min_interval"),
        ("true", 'schedule.times = "monday=9:00|tuesday=9:05"', None),
        ("true", 'max_runtime = "11m"', "at most 10m"),
        ("true", "url_trigger = {}", "no URL triggers"),
        ("true", "plus = true", "for 1 of the flows"),
    ],
)
def test_what_a_plan_forbids_is_refused(advanced, line, message):
    if message is None:
        project = project_file.parse(PLAN % advanced + line)
        assert [project.max_runtime(project.flows[name]) for name in "ab"] == [600, 18000]
    else:
        with pytest.raises(Invalid, match=message):
            project_file.parse(PLAN % advanced + line)


@pytest.mark.parametrize("days", range(7))
def test_an_interval_runs_whatever_day_it_is_applied_on(days):
    anchor = NOW + timedelta(days=days)
    table = Timetable(Schedule(every="7d", skip_days=["saturday"], skip_hours=[0]), "UTC", anchor)
    first, second = islice(table.following(anchor), 2)
    assert (second - first, first.weekday() != 5, first.hour) == (timedelta(days=7), True, 1)


def test_an_anchor_in_a_gap_keeps_its_clock_time_afterwards():
    keys = {"every": "24h", "timezone": "Europe/Berlin", "next_run": "2026-03-29T02:30", "count": 2}
    assert shown(**keys).next[1] == "2026-03-30T02:30:00+02:00"


def test_a_line_that_is_always_skipped_is_dropped_once():
    schedule = Schedule(
        cron="* * * * 1-5||0 12 * * 0||0 12 * * 6#1", skip_days=["sunday", "saturday"]
    )
    assert len(Timetable(schedule, "UTC", NOW).lines) == 1
