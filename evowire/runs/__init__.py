"""The public `Run` and `Model` classes, and their prediction tables."""
