"""Takes in what senders send: webhook deliveries, URL calls and NATS requests."""
