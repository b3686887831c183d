"""The engine's rules, in a simulated world with a given clock."""
