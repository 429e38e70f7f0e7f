from nki import _signatures, _tracer
from nki.isa import constants

globals().update(constants.ENUMERATIONS, **_tracer.functions(__name__, _signatures.ISA))
globals().update({f"{each.name}_engine": each for each in constants.ENUMERATIONS["engine"]})
