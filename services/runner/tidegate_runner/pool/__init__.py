"""Starts, lends and replaces worker processes."""
