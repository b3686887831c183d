from pathlib import Path

from tidegate import testing

PROJECT = Path(__file__).parent
BOUNCE = {"sg_event_id": "1", "email": "ada@example.com", "event": "bounce"}


def test_each_event_of_a_delivery_is_emitted():
    events = [BOUNCE, BOUNCE | {"sg_event_id": "2"}]
    run = testing.run_flow("split", PROJECT, json=events)
    assert run.emitted == [("mail_event", event) for event in events]


def test_bounces_are_counted():
    run = testing.run_flow("note_bounce", PROJECT, json=BOUNCE, state={"bounces": 2})
    assert run.state == {"bounces": 3}
