"""The studies that `make experiments` runs. Each module has a `main` function."""
