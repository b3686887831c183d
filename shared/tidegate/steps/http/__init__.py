"""The HTTP step."""
