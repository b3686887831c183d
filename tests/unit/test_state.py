"""What a key's state keeps."""

import asyncio
from decimal import Decimal

import pytest

from tidegate import Permanent
from tidegate.bodies import encoding
from tidegate.steps import state
from tidegate.steps.journal import Journal, Storage


def test_a_state_that_is_shown_and_put_back_has_the_same_types_digits_and_secrets():
    kept = {"sums": [Decimal("19.95"), Decimal(5), Decimal("19.90")], "at": 1e-7, "id": 10**30}
    hidden = {"token": "0123456789-secret"}
    kept["next"] = f"/page/2?token={hidden['token']}"
    kept["seen"] = {kept["next"]: "today"}
    stored = state.pack(kept, hidden)
    put = state.from_json(encoding.as_json(state.unpack(stored, {})), stored, hidden)
    assert repr(state.unpack(state.pack(put, hidden), hidden)) == repr(kept)


def test_a_whole_number_takes_the_type_of_the_one_it_replaces_if_that_holds_it():
    stored = state.pack({"a": 1.0, "b": Decimal("1.5"), "c": 1, "d": 1.0}, {})
    put = state.from_json('{"a": 2, "b": 2, "c": 2, "d": 9007199254740993}', stored, {})
    assert repr(list(put.values())) == repr([2.0, Decimal(2), 2, 2**53 + 1])


def test_a_fraction_is_a_float_only_if_that_changes_nothing():
    given = '{"a": 0.5, "b": 19.90, "c": 1.50, "d": 0.10000000000000000001, "e": 1e400}'
    wanted = [0.5, Decimal("19.90"), 1.5, Decimal("0.10000000000000000001"), Decimal("1e400")]
    put = state.from_json(given, state.pack({"c": 1.0, "d": 1.0}, {}), {})
    assert repr(list(put.values())) == repr(wanted)


@pytest.mark.parametrize(
    "change", [lambda kept: kept.get()["seen"].append(2), lambda kept: kept.replace({})]
)
def test_a_call_that_a_retry_leaves_out_may_read_the_state_but_not_change_it(change):
    kept = state.State(state.pack({"seen": [1]}, {}), {})
    journal = Journal({}, {}, Storage(), print)
    assert journal.once("reads", lambda: kept.get()["seen"]) == [1]
    with pytest.raises(Permanent, match="which a retry would leave out"):
        journal.once("changes", change, kept)
    # The step has caught the error, and its cycle must fail all the same.
    with pytest.raises(Permanent, match="which a retry would leave out"):
        kept.packed()


async def test_a_change_to_the_state_is_noticed_in_the_tasks_that_such_a_call_starts():
    kept, journal = state.State(b"", {}), Journal({}, {}, Storage(), print)

    async def change():
        kept.get()["seen"] = 1

    with pytest.raises(Permanent, match="which a retry would leave out"):
        await journal.once("changes", lambda: asyncio.gather(change()))
