"""Which signals to the runners are gathered, with a given clock."""

from tidegate_gateway.ingress.wakes import Pace


def test_only_a_queue_that_is_written_often_waits_and_only_while_that_lasts():
    pace = Pace()
    busy = [pace.waits("busy", 100 + n / 100) for n in range(30)]
    assert (busy[:4], busy[6:]) == ([False] * 4, [True] * 24)
    assert not pace.waits("quiet", 100.3)
    assert pace.ends_at <= 100.36
    assert not any(pace.waits("busy", 101 + n / 25) for n in range(50))
