"""One example for each network family, with its figure."""
