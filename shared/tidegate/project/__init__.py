"""Holds what a project file can define, and the code that reads and checks it."""
