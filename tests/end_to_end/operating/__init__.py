"""What operators and subscribers use."""
