"""Owns lanes, decides what runs next, and records it in the log."""
