"""What every running process needs: settings, a checked connection, health and metrics."""
