"""The queue service: applies the retention and deactivation policies."""
