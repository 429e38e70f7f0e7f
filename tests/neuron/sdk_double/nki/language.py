import enum

from nki import _signatures, _tracer

_DTYPES = """
int8 int16 int32 int64 uint8 uint16 uint32 float16 bfloat16 float32 tfloat32 float8_e4m3
float8_e4m3fn float8_e5m2 float8_e8m0fnu float8_e4m3fn_x4 float8_e5m2_x4 float4_e2m1fn_x4
"""

MemoryRegion = enum.Enum("MemoryRegion", "sbuf psum private_hbm shared_hbm", module=__name__)
hbm = MemoryRegion.private_hbm
bool_ = "bool"


class NKIObject:
    pass


class NkiTensor:
    pass


class _TileSize:
    def __getattr__(self, name):
        return getattr(_tracer.recorder_module(__name__).tile_size, name)


tile_size = _TileSize()
globals().update(MemoryRegion.__members__, **{name: name for name in _DTYPES.split()})
globals().update(_tracer.functions(__name__, _signatures.LANGUAGE + "bypass() prelu()"))
