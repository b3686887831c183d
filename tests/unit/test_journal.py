"""What a cycle puts into its trigger's journal, and what the next attempt makes of it."""

import contextlib
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from multidict import CIMultiDict, CIMultiDictProxy

from tests.harness.contexts import context
from tidegate import Permanent, testing
from tidegate.project.definitions import Flow, Step
from tidegate.steps.calls import drive
from tidegate.steps.cycle import Cycle, Host, Resumed
from tidegate.steps.emits import Emits
from tidegate.steps.http.http_reply import Reply
from tidegate.steps.journal import Journal, Storage
from tidegate.steps.kinds import Kinds
from tidegate.steps.outline import Outline
from tidegate.steps.scope import Scope
from tidegate.steps.state import State, pack, unpack

SECRET = 'p\u00e4ss "word"/0123456789'


class Kept(Storage):
    def __init__(self):
        self.entries = {}

    def add(self, entries):
        self.entries |= entries


def journal(kept, secret=SECRET):
    return Journal(dict(kept.entries), {"key": secret}, kept, lambda _: None)


PLAIN = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(allow_nan=False, allow_infinity=False),
    st.decimals(allow_nan=False, allow_infinity=False),
    st.text(),
    st.text().map(lambda text: f"{text}{SECRET}{text}"),
)


@given(st.recursive(PLAIN, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner)))
def test_a_later_attempt_gets_the_very_same_result_and_no_secret_is_stored(value):
    kept = Kept()
    assert repr(journal(kept).once("n", lambda: value)) == repr(value)
    assert repr(journal(kept).once("n", pytest.fail)) == repr(value)
    assert b"/0123456789" not in b"".join(kept.entries.values())


def test_a_secret_that_has_changed_comes_back_as_it_is_now():
    kept = Kept()
    journal(kept).once("n", lambda: f"Bearer {SECRET}")
    assert b"word" not in kept.entries[" once n#1"]
    assert journal(kept, "new").once("n", pytest.fail) == "Bearer new"


@pytest.mark.parametrize(
    ("value", "why"),
    [
        (b"x", "is not JSON: it is or holds a value of type bytes"),
        ({1: 2}, "is not JSON: it holds a dict with a key that is not text"),
        ([float("nan")], "is not JSON: it is or holds nan"),
        ("\ud800", "is not JSON: it holds text with half a character"),
        ("x" * 300_000, "is too large: 300,002 bytes"),
    ],
    ids=range(5),
)
def test_a_result_that_cannot_be_kept_fails_for_good_by_name(value, why):
    result = testing.run(lambda ctx: ctx.once("charge", lambda: value))
    assert isinstance(result.error, Permanent)
    assert str(result.error).startswith(f'the result of ctx.once("charge") {why}')


def test_a_reply_too_large_to_keep_still_counts_as_done():
    kept = Kept()
    journal(kept).note("post", Reply(201, CIMultiDictProxy(CIMultiDict(A="b")), b"x" * 300_000))
    _, reply = journal(kept).get("post")
    assert (reply.status, reply.headers["a"]) == (201, "b")
    with pytest.raises(Permanent, match="too large for the journal"):
        reply.json()


def attempt(flow, functions, kept, pause=None, state=b"", emits=None):
    """Runs one cycle, and returns it with its error."""
    ctx, errors = context({"items": [], "n": Decimal("1.50")}), []
    host = Host(
        Kinds(None, functions.get, None, {}),
        id,
        id,
        id,
        lambda e, step: errors.append(f"{step}: {e}"),
        id,
    )
    cycle = Cycle(
        Outline(flow), ctx, Scope(ctx, {}), journal(kept), emits or Emits(), State(state, {}), host
    )
    drive(cycle.run(Resumed("t1", pause)), lambda call: call.function())
    if cycle.pause:
        kept.entries = cycle.pause.journal
    return cycle, errors


@given(st.lists(st.sampled_from(["json", "set", "sleep"]), max_size=6), st.booleans(), st.data())
def test_whatever_fails_each_call_of_once_is_made_once_and_gets_its_own_result(
    kinds, commits, data
):
    """Every step uses the same name, so any slip in the numbering hands one another's result."""
    made, kept, failures = [], Kept(), data.draw(st.sets(st.integers(0, 6)))
    last_pause = max((n for n, kind in enumerate(kinds) if kind == "sleep"), default=-1)

    def function(number):
        def step(ctx):
            assert ctx.once("same", lambda: made.append(number) or number) == number
            if number in failures:
                failures.remove(number)
                raise RuntimeError("down")
            return {1} if kinds[number] == "set" and number > last_pause else number

        return step

    functions = {str(n): function(n) for n, kind in enumerate(kinds) if kind != "sleep"}
    steps = [
        Step(python=str(n)) if str(n) in functions else Step(sleep="1s") for n in range(len(kinds))
    ]
    pause = None
    while True:
        cycle, errors = attempt(Flow(steps, auto_commit=commits), functions, kept, pause)
        assert all(error.endswith("down") for error in errors)
        if not (errors or cycle.pause):
            break
        pause = cycle.pause.pause.step if cycle.pause else pause
    assert made == list(map(int, functions))


def test_variables_changed_in_place_outlast_a_pause_even_if_it_is_then_removed():
    seen, kept = [], Kept()
    functions = {
        "add": lambda ctx: ctx.variables["items"].append(1),
        "see": lambda ctx: seen.append(ctx.variables),
    }
    add, see = Step(python="add"), Step(python="see")
    attempt(Flow([add, Step(sleep="1s"), see]), functions, kept)
    attempt(Flow([add, see]), functions | {"add": pytest.fail}, kept, "sleep 1s")
    assert seen == [{"items": [1], "n": Decimal("1.50")}]


def test_a_variable_that_is_not_json_stops_a_pause_before_the_commit():
    done = []

    def connect(ctx):
        ctx.variables["db"] = object()
        ctx.on_commit(lambda: done.append("commit"))
        ctx.on_rollback(lambda: done.append("rollback"))

    _, (error,) = attempt(Flow([Step(python="c"), Step(sleep="1s")]), {"c": connect}, Kept())
    assert error.startswith(
        'step 2 (sleep 1s): cannot pause, because the variable "db" is not JSON'
    )
    assert done == ["rollback"]


def test_a_result_that_is_too_large_fails_before_the_commit():
    flow = Flow([Step(name="a", python="a")], result="${steps.a}")
    cycle, errors = attempt(flow, {"a": lambda ctx: "x" * 300_000}, Kept())
    assert (cycle.result, errors) == (
        None,
        ["result: it is too large: 300,002 bytes, and the limit is 256 KiB"],
    )


@pytest.mark.parametrize(("begins_with", "calls", "told"), [(0, 1, b"1"), (5, 2, b"6")])
def test_auto_commit_repeats_steps_that_used_a_state_only_if_it_has_changed(
    begins_with, calls, told
):
    made, kept, emits = [], Kept(), Emits()

    def bump(ctx):
        made.append(ctx.state["n"])
        ctx.state["n"] += 1

    functions = {"bump": bump, "tell": lambda ctx: ctx.emit("t", ctx.state["n"]), "last": id}
    flow = Flow([Step(python=name) for name in functions], auto_commit=True)
    attempt(flow, functions | {"last": lambda ctx: 1 / 0}, kept, state=pack({"n": 0}, {}))
    cycle, _ = attempt(flow, functions, kept, state=pack({"n": begins_with}, {}), emits=emits)
    assert (len(made), [bytes(event.body) for event in emits.latest]) == (calls, [told])
    assert unpack(cycle.state, {}) == {"n": begins_with + 1}


def test_an_event_that_was_refused_fails_the_cycle_even_if_that_is_caught():
    def tell(ctx):
        with contextlib.suppress(Permanent):
            ctx.emit("t", {1})

    for step in (tell, lambda ctx: ctx.on_commit(lambda: tell(ctx))):
        assert "is not JSON" in str(testing.run(step).error)
