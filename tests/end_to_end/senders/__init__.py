"""What senders and callers meet."""
