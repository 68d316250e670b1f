"""The keras engine."""
