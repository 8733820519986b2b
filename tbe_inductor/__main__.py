"""The command line: `python -m tbe_inductor demo`."""

import argparse
import sys

from . import demo
from .errors import Error


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tbe_inductor")
    commands = parser.add_subparsers(dest="command", required=True)
    command = commands.add_parser("demo", help="train a small DLRM on synthetic clicks, beside nn.EmbeddingBag")
    command.add_argument("--steps", type=int, default=400)
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be 1 or more")
    try:
        demo.main(args.steps)
    except Error as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
