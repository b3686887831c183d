"""A service loads no optional package that it does not need."""

import subprocess
import sys

import pytest

SCRIPT = """
import sys, tidegate_cli.main
from tidegate.basics import lean_imports
lean_imports.load(sys.argv[1])
import tidegate_scheduler.main
print(*(name for name in ("aiohttp", "rich") if name in sys.modules))
"""


@pytest.mark.parametrize(("url", "loaded"), [("nats://a", []), ("wss://a", ["aiohttp"])])
def test_aiohttp_is_loaded_only_for_a_websocket(url, loaded):
    assert subprocess.check_output([sys.executable, "-c", SCRIPT, url], text=True).split() == loaded
