"""Holds the events and the rules that decide and fold them. Nothing here talks to the broker."""
