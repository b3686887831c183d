"""Reads and writes the log on the broker."""
