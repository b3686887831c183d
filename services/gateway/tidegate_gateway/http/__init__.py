"""Reads requests and writes replies, for every kind of route."""
