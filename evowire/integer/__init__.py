"""Compilation of a network to integer arithmetic, and its cost model for a Cortex-M0+."""
