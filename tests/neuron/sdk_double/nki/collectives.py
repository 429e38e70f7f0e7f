import dataclasses

from nki import _signatures, _tracer


@dataclasses.dataclass
class ReplicaGroup:
    _value: list


globals().update(_tracer.functions(__name__, _signatures.COLLECTIVES))
