"""Runs one service. `up` starts this module, which loads none of the command's other parts."""

import importlib
import sys
from typing import NoReturn

from tidegate.basics import lean_imports
from tidegate.service.settings import Settings


def run(service: str, settings: Settings) -> NoReturn:
    lean_imports.load(settings.nats)
    # The imports are late, so that each process holds only its own service in memory.
    from tidegate.service.life_cycle import serve

    serve(service, settings, importlib.import_module(f"tidegate_{service}.main").set_up)


if __name__ == "__main__":
    run(sys.argv[1], Settings.from_the_parent())
