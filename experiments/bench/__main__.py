import argparse
from importlib import import_module
from pathlib import Path

BENCHMARKS = (
    "engines",
    "stacked",
    "cluster",
    "timings",
    "shapes",
    "runs",
    "broad",
    "defaults",
    "laws",
    "comparison",
    "quality",
    "scale",
    "shipping",
    "chip",
    "signals",
    "anomalies",
    "jobs",
    "measures",
)
BENCHMARKS_REQUIRING_DATA = (
    "broad",
    "defaults",
    "laws",
    "chip",
    "signals",
    "anomalies",
    "comparison",
    "quality",
    "runs",
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write the benchmarks' tables to results/.")
    parser.add_argument("parts", nargs="*", help=f"any of: {', '.join(BENCHMARKS)}; default: all")
    parser.add_argument("--data", type=Path, required=True, help="the directory that contains uci/")
    parser.add_argument("--quick", action="store_true", help="a short comparison on inner splits")
    arguments = parser.parse_args()
    benchmarks = arguments.parts or BENCHMARKS
    if arguments.quick:
        benchmarks = ["comparison"]
    uci_directory = arguments.data / "uci"
    for benchmark in benchmarks:
        if benchmark in BENCHMARKS_REQUIRING_DATA and not uci_directory.is_dir():
            print(f"Skipping {benchmark}: there is no {uci_directory}. See docs/benchmarks.md.")
        else:
            import_module(f"experiments.bench.{benchmark}").main(arguments)
