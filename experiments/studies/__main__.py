import argparse
from importlib import import_module

STUDIES = (
    "random_wiring",
    "uncertainty",
    "optimal_wiring",
    "left_to_chance",
    "depth",
    "inputs",
    "showcase",
)

parser = argparse.ArgumentParser(description="Write the studies' figures and tables to results/.")
parser.add_argument("names", nargs="*", help=f"any of: {', '.join(STUDIES)}; default: all")
for study in parser.parse_args().names or STUDIES:
    import_module(f"experiments.studies.{study}").main()
