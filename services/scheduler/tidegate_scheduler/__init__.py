"""The scheduler: publishes RunDue for ticks and for delayed triggers."""
