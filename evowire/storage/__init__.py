"""The run directory and its checkpoint."""
