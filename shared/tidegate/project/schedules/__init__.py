"""Computes when a schedule is due. Nothing here reads the clock, and instants are in UTC."""
