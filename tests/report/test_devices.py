"""On the stand-in device, whose clock counts operators and not seconds."""

import json

import pytest

from tests.report.reports import reports, rows, run, seconds
from tests.support.stand_ins import device

pytestmark = pytest.mark.skipif(
    bool(device.why_unavailable()), reason=device.why_unavailable() or ""
)


def train(mode, calls):
    result = run("-m", "tests.report.on_a_device", mode, calls)
    report = reports(result.stderr)[""]
    (row,) = rows(report)
    assert (row["backend"], row["calls"]) == ("native on gadget:0", str(calls))
    return json.loads(result.stdout), row, report


def assert_device_time(row, calls, scaled):
    for direction, cost in (("forward", 1), ("backward", 3)):
        assert row[direction].startswith("~") == scaled
        assert seconds(row[direction]) == pytest.approx(calls * cost, rel=0.05)


def test_events_time_every_call_and_never_wait():
    seen, row, report = train("events", 40)
    assert (seen["waits"], seen["events"]) == (0, 4 * 40)
    assert_device_time(row, 40, scaled=False)
    assert "`fast` is off. It would time native against portable" in report


@pytest.mark.slow
def test_without_events_only_calls_2_4_8_and_so_on_wait():
    seen, row, report = train("no events", 100)
    assert seen["waits"] == 6 * 4  # before and after, in each direction
    assert_device_time(row, 100, scaled=True)
    assert "~ is scaled up" in report


@pytest.mark.slow
def test_a_device_that_falls_behind_gets_no_more_events():
    seen, row, _ = train("backlog", 40)
    assert seen["waits"] == 0
    assert seen["events"] < 2 * 20
    assert_device_time(row, 40, scaled=True)


@pytest.mark.slow
def test_trials_and_probes_are_left_out():
    seen, row, report = train("trials", 2)
    assert seen["first"] > 8
    assert seconds(row["forward"]) + seconds(row["backward"]) < 0.1  # a trial is several seconds
    assert "`fast`" not in report
