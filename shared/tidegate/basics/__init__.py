"""Holds small types and conversions that depend on nothing else in Tidegate."""
