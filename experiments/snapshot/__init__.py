"""Record results for fixed seeds, and compare two recordings from the same machine.

Only evowire's documented interface is used, so one script can record different revisions.
"""
