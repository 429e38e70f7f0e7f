"""The command line: `python -m jax_nki demo` and `python -m jax_nki check`."""

import argparse
import sys
from collections.abc import Sequence

import jax

from jax_nki import demo
from jax_nki.selftest import runner, worker


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m jax_nki")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="run a dynamic loop and a ring, checked against plain JAX")
    check = commands.add_parser("check", help="test every op on the devices present")
    check.add_argument("probes", nargs="*", help=f"by default, all of {', '.join(worker.PROBES)}")
    check.add_argument("--json", action="store_true", help="print the report as JSON")
    check.add_argument(
        "--timeout",
        type=float,
        default=900,
        metavar="SECONDS",
        help="the time limit of each probe, compiling included (default: %(default)s)",
    )
    options = parser.parse_args(argv)
    if options.command == "demo":
        jax.config.update("jax_num_cpu_devices", demo.CPU_DEVICES)
        return demo.run()
    if unknown := [name for name in options.probes if name not in worker.PROBES]:
        check.error(f"there is no probe {unknown[0]!r}; choose from {', '.join(worker.PROBES)}")
    if not 0 < options.timeout < 1e6:
        check.error(
            f"--timeout is {options.timeout:g}; pass more than 0 seconds, and under a million"
        )
    return runner.run(options.probes, as_json=options.json, seconds=options.timeout)


if __name__ == "__main__":
    sys.exit(main())
