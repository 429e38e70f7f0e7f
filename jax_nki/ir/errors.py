"""What is raised or warned when a kernel breaks a rule."""

from typing import NamedTuple


class Location(NamedTuple):
    """A line of the user's source."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class KernelError(Exception):
    """A kernel broke a rule at trace time.

    Attributes:
      problem: What is wrong, with the values and the remedy.
      kernel: The kernel's name.
      location: The file and line at fault, where there is one.
    """

    def __init__(
        self, problem: str, kernel: str | None = None, location: Location | None = None
    ) -> None:
        super().__init__(problem)
        self.problem = problem
        self.kernel = kernel
        self.location = location

    def __str__(self) -> str:
        if self.kernel is None:
            return self.problem
        where = f" at {self.location}" if self.location else ""
        return f"kernel '{self.kernel}'{where}: {self.problem}"


class KernelWarning(UserWarning):
    """A kernel does something that is hazardous, or depends on the SDK's version, on the chip."""


class LoopStepError(KernelError, AssertionError):
    """A bad step for a dynamic loop, for which AWS documents an `AssertionError`."""


class RunTimeValueError(KernelError, TypeError):
    """Python asked for a value that only the chip will know; AWS documents a `TypeError`."""


class KernelIndexError(KernelError, IndexError):
    """A constant index lies outside its tensor."""
