"""Starts the projector's process."""

import os

from tidegate.basics import lean_imports

if __name__ == "__main__":
    lean_imports.load(os.environ["TIDEGATE_SETTINGS"])
    from tidegate_gateway.projection import projector

    projector.main()
