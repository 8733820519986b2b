"""The command line: `python -m tbe_inductor demo | kernels | env`."""

import argparse
import sys

from . import demo
from .errors import Error
from .review import command, environment


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tbe_inductor")
    commands = parser.add_subparsers(dest="command", required=True)
    training = commands.add_parser("demo", help="train a small DLRM on synthetic clicks, beside nn.EmbeddingBag")
    training.add_argument("--steps", type=int, default=400)
    command.add_arguments(commands.add_parser("kernels", help="print the kernels for some tables and an optimizer"))
    commands.add_parser("env", help="print what a bug report needs")
    args = parser.parse_args()
    if args.command == "demo" and args.steps < 1:
        parser.error("--steps must be 1 or more")
    try:
        if args.command == "demo":
            demo.main(args.steps)
        elif args.command == "kernels":
            print(command.run(args), end="")
        else:
            print(environment.report())
    except Error as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
