"""An estimate of when each instruction would run on the chip.

Dynamic loops and branches cut a program into stretches of straight code. Engines overlap within a
stretch but not across its ends, so each is scheduled once, however often it runs.
"""

from jax_nki.ir.schedule.scheduler import Schedule, Slot, schedule
from jax_nki.ir.schedule.stretches import Stretch, stretches
from jax_nki.ir.schedule.tasks import Track

__all__ = ["Schedule", "Slot", "Stretch", "Track", "schedule", "stretches"]
