import dataclasses
import enum

OptLevel = enum.Enum("OptLevel", "O0 O1 O2", module=__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompileConfig:
    dead_code_elim: bool = True
    opt_level: OptLevel | None = None
