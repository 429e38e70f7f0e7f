"""Keeps the kernels that have been lowered since results last agreed, for a failure to show."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

from jax_nki.ir.printer import print_program
from jax_nki.ops.kernel import logger


class _Suspects(logging.Handler):
    def __init__(self, on_change: Callable[[list[str]], object]) -> None:
        super().__init__()
        self.sources: list[str] = []
        self.on_change = on_change

    def emit(self, record: logging.LogRecord) -> None:
        arguments: Any = record.args
        self.sources = sorted({*self.sources, print_program(arguments[0].program)}, key=len)
        self.on_change(self.sources)


@contextlib.contextmanager
def watching(on_change: Callable[[list[str]], object]) -> Iterator[None]:
    """Passes `on_change` the suspects' NKI source, shortest first, before any of them runs."""
    handler, level = _Suspects(on_change), logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        logger.setLevel(level)
        logger.removeHandler(handler)


def clear() -> None:
    for handler in logger.handlers:
        if isinstance(handler, _Suspects):
            handler.sources = []
            handler.on_change([])
