"""Usage: python -m experiments.snapshot record DIRECTORY | compare DIRECTORY DIRECTORY"""

import argparse
import sys
import time
from pathlib import Path

import evowire
from experiments.snapshot.cases import CASES
from experiments.snapshot.comparison import compare_recordings
from experiments.snapshot.recording import record_case


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m experiments.snapshot")
    commands = parser.add_subparsers(dest="command", required=True)
    record_parser = commands.add_parser("record", help="write NAME.npz for each case")
    record_parser.add_argument("directory", type=Path)
    record_parser.add_argument(
        "--source", type=Path, help="fail unless evowire is from this checkout"
    )
    compare_parser = commands.add_parser("compare", help="exit with 1 if two recordings differ")
    compare_parser.add_argument("expected", type=Path)
    compare_parser.add_argument("actual", type=Path)
    for command in (record_parser, compare_parser):
        command.add_argument("--only", nargs="+", choices=CASES, default=CASES, metavar="NAME")
        command.add_argument("--no-keras", action="store_true", help="skip cases that need Keras")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    case_names = list(arguments.only)
    if arguments.no_keras:
        case_names = [name for name in case_names if not CASES[name].needs_keras]
    if arguments.command == "compare":
        if not compare_recordings(arguments.expected, arguments.actual, case_names):
            sys.exit(1)
        return

    source = Path(evowire.__file__).resolve().parents[1]
    if arguments.source and arguments.source.resolve() != source:
        sys.exit(f"evowire was imported from {source}, but --source is {arguments.source}.")
    print(f"Recording evowire from {source}")
    arguments.directory.mkdir(parents=True, exist_ok=True)
    for name in case_names:
        start_time = time.perf_counter()
        record_case(CASES[name], arguments.directory / f"{name}.npz")
        print(f"{name}: {time.perf_counter() - start_time:.1f} s", flush=True)


if __name__ == "__main__":
    main()
