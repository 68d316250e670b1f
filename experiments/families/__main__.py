import argparse
from importlib import import_module
from pathlib import Path

EXAMPLES = ("convolutional", "recurrent", "autoencoder", "graph", "adversarial")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write each family's example to results/.")
    parser.add_argument("parts", nargs="*", help=f"any of: {', '.join(EXAMPLES)}; default: all")
    parser.add_argument(
        "--data", type=Path, required=True, help="the data directory; see docs/benchmarks.md"
    )
    arguments = parser.parse_args()
    for example in arguments.parts or EXAMPLES:
        import_module(f"experiments.families.{example}").main(arguments.data)
