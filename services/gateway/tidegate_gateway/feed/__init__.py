"""The server-sent events behind `/api/events`."""
