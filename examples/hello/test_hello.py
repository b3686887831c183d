from pathlib import Path

from tidegate import testing

PROJECT = Path(__file__).parent


def test_it_greets():
    run = testing.run_flow("hello", PROJECT, body="abc", variables={"greeting": "Hi"})
    assert (run.status, run.log) == ("SUCCESS", ["Hi! Got 3 bytes."])
