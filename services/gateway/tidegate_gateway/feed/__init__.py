"""Supplies the server-sent events behind `/api/events`."""
