"""Runs a flow in the foreground with nothing stored, for `tidegate try` and for tests."""
