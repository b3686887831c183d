"""Decides who may use the API and the console."""
