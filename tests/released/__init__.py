"""What released versions stored must still open."""
