"""Microcontroller experiments: the ARM toolchain, the cost model's fit, and emlearn baselines."""
