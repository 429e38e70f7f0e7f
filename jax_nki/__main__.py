"""The command line: `python -m jax_nki`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

import jax

from jax_nki import demo


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m jax_nki")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help=demo.__doc__)
    parser.parse_args(argv)
    jax.config.update("jax_num_cpu_devices", demo.CPU_DEVICES)
    return demo.run()


if __name__ == "__main__":
    sys.exit(main())
