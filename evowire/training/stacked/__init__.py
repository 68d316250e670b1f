"""The stacked engine."""
