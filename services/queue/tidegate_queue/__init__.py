"""The queue service: applies the policies that deactivate flows."""
