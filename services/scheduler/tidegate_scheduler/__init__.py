"""The scheduler: publishes RunDue when a delayed trigger's time has come."""
