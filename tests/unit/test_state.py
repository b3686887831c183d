"""What a key's state keeps."""

from decimal import Decimal

from tidegate.bodies import encoding
from tidegate.steps import state


def test_a_state_that_is_shown_and_put_back_has_the_same_types_and_digits():
    kept = {"sums": [Decimal("19.95"), Decimal(5), Decimal("19.90")], "at": 1e-7, "id": 10**30}
    put = state.from_json(encoding.as_json(kept), kept)
    assert repr(state.unpack(state.pack(put, {}), {})) == repr(kept)


def test_a_fraction_is_a_float_only_if_that_changes_nothing():
    given = '{"a": 0.5, "b": 19.90, "c": 1.50, "d": 0.10000000000000000001, "e": 1e400}'
    wanted = [0.5, Decimal("19.90"), 1.5, Decimal("0.10000000000000000001"), Decimal("1e400")]
    assert repr(list(state.from_json(given, {"c": 1.0, "d": 1.0}).values())) == repr(wanted)
