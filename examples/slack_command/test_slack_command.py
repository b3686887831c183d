import json
from pathlib import Path

from tidegate import testing

PROJECT = Path(__file__).parent


def test_it_answers_with_the_stock():
    run = testing.run_flow("stock", PROJECT, form={"text": " a-1"})
    assert json.loads(run.response.body) == {"text": "A-1: 12 in stock"}
