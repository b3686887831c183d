"""Runs HTTP steps: builds the request, sends it and judges the reply."""
