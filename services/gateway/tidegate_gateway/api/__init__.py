"""Holds the routes of the admin API."""
