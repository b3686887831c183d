"""Small types and conversions that every other floor uses."""
