"""Read tabular files and containers, and parse their columns into raw numeric rows."""
