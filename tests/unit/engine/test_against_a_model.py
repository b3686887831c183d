"""Generated arrivals, failures, discards, edits and crashes. `World` checks every step of them."""

from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.unit.engine.world import ALWAYS, MANUAL, World
from tidegate.project.definitions import Batch, Debounce, Retry, Schedule
from tidegate_runner.engine import gathering, queues, window

CONCURRENCY = st.sampled_from([None, 1, 3, 50])
FLOWS = st.fixed_dictionaries(
    {
        "concurrency": CONCURRENCY,
        "retry": st.sampled_from([None, Retry(attempts=3, delay="100ms")]),
        "on_error": st.sampled_from([None, "park", "hold", "stop"]),
        "on_failure": st.sampled_from([None, "alarm"]),
        "throttle": st.sampled_from([None, None, None, "1000/s"]),
        "schedule": st.sampled_from([None, None, None, Schedule(every="1m")]),
        "max_cycles": st.sampled_from([5, 1000]),
    }
)
ACTS = (
    ["burst"] * 4
    + ["manual", "discard", "edit", "cancel", "retry", "activate", "deactivate"]
    + ["kill_workers", "start_runner", "lose_lease", "crowd", "use_up_plan", "tick"]
)
GATHERINGS = [
    {"batch": Batch(4, "50ms"), "debounce": None},
    {"batch": Batch(2, "1s", "30ms"), "debounce": None},
    {"batch": None, "debounce": Debounce("30ms")},
    {"batch": None, "debounce": None},
]


def acts(*more):
    return st.lists(st.sampled_from([*ACTS, *more]), min_size=5, max_size=25)


def act(world, what, short):
    choose, waiting = world.random.choice, world.waiting()
    if what == "burst":
        for _ in range(choose((1, 5, 25))):
            fails = choose([0] * 8 + [1, 2, ALWAYS])
            world.send(
                choose((None, 1, 1, 1, 2, 3, 4)),
                fails,
                choose((0.001, 0.05)),
                short=short,
                wanted=choose((True, True, not world.flow.definition.when)),
            )
    elif what == "manual":
        world.send(queue=MANUAL, fails=choose((0, 0, 1)))
    elif what == "edit":
        world.define(concurrency=choose((None, 1, 3, 50)))
    elif what == "regather":
        world.define(**choose(GATHERINGS))
        world.may_split = True
    elif what in ("discard", "retry", "cancel"):
        for seq in waiting[:1] + world.random.sample(waiting, len(waiting) // 5):
            getattr(world, what)(seq)
    else:
        getattr(world, what)()
    world.run(choose((0, 0.003, 0.02, 0.06, 0.5)))


def play(seed, keyed, flow, acts):
    world = World(seed, keyed, **flow)
    for number, what in enumerate(acts):
        # The first triggers have the short keys of format 1.
        act(world, what, short=number < 2 and not flow.get("when"))
    world.used_up = False
    world.run(60)
    holds = keyed and flow["on_error"] in (None, "hold") and not flow["schedule"]
    if holds and world.engine.queues.active:
        held = {world.key_of[key.first] for key in world.engine.queues.fed.keys.values()}
        assert {world.key_of[seq] for seq in world.waiting()} <= held
        assert len(held) == world.state.held, "only held keys have anything left"
    world.failures_left = dict.fromkeys(world.failures_left, 0)
    world.activate()
    world.run(60)
    for _ in range(len(world.waiting()) if flow["schedule"] else 0):
        world.tick()
        world.run(5)
    ledger = world.load()
    assert (world.waiting(), ledger.size, ledger.head.base) == ([], 0, None)
    assert world.engine.is_at_rest
    assert {one.outcome.seq for one in world.parked} == {
        seq for seq, outcome in world.final.items() if outcome.parked
    }


@settings(max_examples=100)
@given(st.integers(0, 10**6), st.booleans(), FLOWS, acts())
def test_keys_keep_their_order_and_each_trigger_ends_once(seed, keyed, flow, acts):
    # With so little known of each key, most of its triggers have to be read again.
    with (
        mock.patch.object(window, "KNOWN_PER_KEY", 3),
        mock.patch.object(queues, "KNOWN_PER_KEY", 8),
    ):
        play(seed, keyed, flow, acts)


@settings(max_examples=100)
@given(st.integers(0, 10**6), st.booleans(), FLOWS, st.sampled_from(GATHERINGS), acts("regather"))
def test_that_holds_for_batches_and_debouncing_too(seed, keyed, flow, gathers, acts):
    with (
        mock.patch.multiple(gathering, SLACK=2, MOST_PER_KEY=12, MOST_AHEAD=20),
        mock.patch.multiple(window, KNOWN_PER_KEY=3, CACHE_BYTES=2048),
        mock.patch.object(queues, "KNOWN_PER_KEY", 8),
    ):
        play(seed, keyed, flow | gathers | {"when": {"json:a": 1}}, acts)
