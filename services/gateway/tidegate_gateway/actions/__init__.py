"""Carries out the operator's actions that need more than one append to the log."""
