"""Reads and writes HTTP bodies: text, forms and JSON."""
