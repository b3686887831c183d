"""Load from wrk, to loopback and for a fixed time."""

import json
import re
import subprocess
import tempfile
from typing import NamedTuple

_SCRIPT = """
{setup}
done = function(summary, latency)
  local e = summary.errors
  io.write(string.format("RESULT %d %d %d %d\\n", summary.requests, summary.duration,
    e.status + e.connect + e.read + e.write + e.timeout, latency:percentile(99)))
end
"""


class Load(NamedTuple):
    requests: int
    seconds: float
    p99_ms: float

    @property
    def rate(self):
        return self.requests / self.seconds


def json_body(size=1024, **fields):
    fields = {"order": 1001, **fields}
    empty = json.dumps(fields | {"note": ""})
    return json.dumps(fields | {"note": "x" * (size - len(empty))})


def posting(body):
    return (
        f'wrk.method = "POST"\nwrk.body = [==[{body}]==]\n'
        'wrk.headers["Content-Type"] = "application/json"'
    )


def in_turn(requests):
    """Posts each pair of a path and a body of one line in turn."""
    # They make one text, since a Lua function may have only 65,536 constants.
    lines = "\n".join(f"{path} {body}" for path, body in requests)
    return f"""{posting("")}
        requests, n = {{}}, 0
        init = function()
          for path, body in string.gmatch([==[{lines}]==], "(%S+) ([^\\n]*)") do
            requests[#requests + 1] = wrk.format(nil, path, nil, body)
          end
        end
        request = function()
          n = n % #requests + 1
          return requests[n]
        end"""


def numbered(path, body):
    """Posts the body with 100000, 100001 and so on in place of its `NUMBER`."""
    before, after = body.split("NUMBER")
    return f"""{posting("")}
        n = 99999
        request = function()
          n = n + 1
          return wrk.format(nil, "{path}", nil, [==[{before}]==] .. n .. [==[{after}]==])
        end"""


def spread(body, path, count):
    """Posts to `path` followed by each number below `count`, in turn."""
    return in_turn((f"{path}{number}", body) for number in range(count))


def wrk(port, path, seconds, setup, connections=64):
    with tempfile.NamedTemporaryFile("w", suffix=".lua") as script:
        script.write(_SCRIPT.format(setup=setup))
        script.flush()
        command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout", "10s"]
        said = subprocess.check_output(
            [*command, "-s", script.name, f"http://127.0.0.1:{port}{path}"], text=True
        )
    requests, microseconds, errors, p99 = map(int, re.search(r"RESULT (.*)", said)[1].split())
    assert errors == 0, said
    return Load(requests, microseconds / 1e6, p99 / 1e3)
