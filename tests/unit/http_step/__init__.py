"""The HTTP step, against local servers."""
