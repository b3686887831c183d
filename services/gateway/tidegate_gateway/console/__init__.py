"""Serves the console, whose pages are rendered here and whose buttons call the admin API."""
