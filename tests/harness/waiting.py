import os
import socket
import time

_handed_out = set()


def until(condition, seconds=20, what=None):
    """Gives the condition's first true value, or fails."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, (
            f"still waiting after {seconds} s for {what or condition}"
        )
        time.sleep(0.02)
    return result


def free_port():
    """From a range of this test worker's own, below those that outgoing connections take."""
    first = 20000 + 1000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw9")[2:]) % 10)
    for port in range(first, first + 1000):
        if port not in _handed_out and not listening(port):
            _handed_out.add(port)
            return port
    raise AssertionError("no free port")


def listening(port, address="127.0.0.1"):
    with socket.socket() as probe:
        probe.settimeout(2)
        return probe.connect_ex((address, port)) == 0
