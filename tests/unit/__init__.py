"""Rules and single parts. No broker, and done within a minute."""
