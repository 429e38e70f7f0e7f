import enum

_MEMBERS = {
    "dge_mode": "unknown swdge hwdge none",
    "dma_engine": "dma gpsimd_dma",
    "engine": "unknown tensor scalar gpsimd dma vector sync",
    "matmul_perf_mode": "none double_row",
    "oob_mode": "error skip",
    "reduce_cmd": "idle reset reduce reset_reduce load_reduce",
}
ENUMERATIONS = {name: enum.Enum(name, each, module=__name__) for name, each in _MEMBERS.items()}
ENUMERATIONS["nc_version"] = enum.IntEnum("nc_version", "gen2 gen3 gen4", module=__name__, start=2)
globals().update(ENUMERATIONS)
