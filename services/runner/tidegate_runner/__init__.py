"""The runner: takes triggers from their queues in order and runs the steps."""
