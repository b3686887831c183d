"""The store, on a real nats-server."""
