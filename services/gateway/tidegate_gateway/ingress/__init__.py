"""The ways in for senders: webhooks, URL calls and NATS requests."""
