"""The commands, in groups, and what they share."""
