"""Collects facts about the installation for the doctor, `/metrics` and the console's charts."""
