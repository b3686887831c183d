"""Runs one cycle of a flow, and each kind of step in it."""
