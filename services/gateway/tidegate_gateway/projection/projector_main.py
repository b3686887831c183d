"""Starts the projector's process."""

from tidegate.basics import lean_imports
from tidegate.service.settings import Settings

if __name__ == "__main__":
    lean_imports.load(Settings.from_the_parent().nats)
    from tidegate_gateway.projection import projector

    projector.main()
