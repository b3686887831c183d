"""Operators' actions that take more than one append."""
