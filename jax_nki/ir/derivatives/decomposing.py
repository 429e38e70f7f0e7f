"""What a decomposition is given: an emitter, and tiles that stand for hidden state."""

from jax_nki.ir import views
from jax_nki.ir.chips import PARTITIONS
from jax_nki.ir.derivatives.emitter import Emitter
from jax_nki.ir.enums import engine
from jax_nki.ir.values import View


class Decomposing:
    """Rewrites one core's instructions.

    Attributes:
      carried: The engines whose accumulators some instruction reads after another has left them.
    """

    def __init__(self, emitter: Emitter, carried: set[engine]) -> None:
        self.emitter, self.carried = emitter, carried
        self._accumulators: dict[engine, View] = {}

    def accumulators(self, unit: engine, rows: int) -> View:
        """The tile that replaces an engine's accumulators."""
        if unit not in self._accumulators:
            with self.emitter.hoisted(0):
                self._accumulators[unit] = self.emitter.full((PARTITIONS, 1), 0.0)
        return views.sliced(self._accumulators[unit], 0, 0, rows)
