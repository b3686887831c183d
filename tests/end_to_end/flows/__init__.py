"""How flows run."""
