"""`NKIObject`, the base of kernels' configuration objects, and `ReplicaGroup`."""

from __future__ import annotations

import dataclasses
import enum
import inspect
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

from jax_nki.ir.enums import NkiEnum
from jax_nki.ir.errors import KernelError


class NKIObject:
    """A record, with or without `@dataclass`.

    As in AWS's compiler, plain class attributes are fields too, and a field that has no default
    and is not given is None.
    """

    def __init__(self, *args: object, **kwargs: object) -> None:
        fields = _fields(type(self))
        if len(args) > len(fields):
            raise TypeError(f"{type(self).__name__} has {len(fields)} fields, not {len(args)}")
        given = dict(zip(fields, args, strict=False), **kwargs)
        values = {name: default() for name, default in fields.items() if name not in given}
        for name, value in (values | given).items():
            object.__setattr__(self, name, value)  # Some subclasses are frozen.
        if hasattr(self, "__post_init__"):
            self.__post_init__()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # `@dataclass` leaves alone an __init__ that the class itself holds.
        if cls.__init__ is NKIObject.__init__ and not issubclass(cls, enum.Enum):
            cls.__init__ = NKIObject.__init__  # type: ignore[method-assign]


def _fields(cls: type) -> dict[str, Callable[[], Any]]:
    """Each field, in order, with a function that makes its default."""
    names: dict[str, None] = {}
    for base in reversed(cls.__mro__[:-1]):
        names |= dict.fromkeys(inspect.get_annotations(base))
        names |= {name: None for name, value in vars(base).items() if _is_data(name, value)}
    declared = getattr(cls, "__dataclass_fields__", {})

    def default(name: str) -> Callable[[], Any]:
        factory = getattr(declared.get(name), "default_factory", dataclasses.MISSING)
        return factory if callable(factory) else lambda: getattr(cls, name, None)

    return {name: default(name) for name in names}


def _is_data(name: str, value: object) -> bool:
    return not name.startswith("_") and not hasattr(value, "__get__") and not inspect.isclass(value)


class rg_partition_op(NkiEnum):
    """How `ReplicaGroup.from_partition_op` labels a rank: `rank // n`, `rank % n` or `rank & n`."""

    div = "div"
    mod = "mod"
    bitwise_and = "bitwise_and"


_LABELS = {"div": operator.floordiv, "mod": operator.mod, "bitwise_and": operator.and_}


class ReplicaGroup(NKIObject):
    """The groups of ranks that each run a collective among themselves.

    List every group, each of the same size, with no rank in two. Inside `shard_map`,
    `jax_nki.replica_groups(axis_name)` gives them.
    """

    def __init__(self, groups: Sequence[Sequence[int]]) -> None:
        try:
            self._groups = tuple(tuple(map(_rank, group)) for group in groups)
        except TypeError:
            raise KernelError(
                f"ReplicaGroup takes a list of lists of ranks, such as [[0, 1], [2, 3]], "
                f"not {groups!r}"
            ) from None
        ranks = [rank for group in self._groups for rank in group]
        if len(set(ranks)) < len(ranks):
            repeated = next(rank for rank in ranks if ranks.count(rank) > 1)
            raise KernelError(
                f"{self!r} names rank {repeated} twice, but groups must be disjoint; "
                "put each rank in one group"
            )
        if not ranks or len({len(group) for group in self._groups}) > 1:
            raise KernelError(f"{self!r} has empty or unequal groups; give them one size")

    @staticmethod
    def from_partition_op(world_size: int, op: rg_partition_op, operand: int) -> ReplicaGroup:
        """Groups the ranks below `world_size` for which `op(rank, operand)` is the same."""
        label = _LABELS.get(getattr(op, "name", ""))
        if label is None or operand < (label is not operator.and_):
            raise KernelError(
                f"from_partition_op: op is {op!r} and operand is {operand!r}; pass a member of "
                "ncc.rg_partition_op, and a positive int or a mask"
            )
        groups: dict[int, list[int]] = {}
        for rank in range(world_size):
            groups.setdefault(label(rank, operand), []).append(rank)
        return ReplicaGroup(list(groups.values()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ReplicaGroup) and self._groups == other._groups

    def __hash__(self) -> int:
        return hash(self._groups)

    def __repr__(self) -> str:
        return f"ReplicaGroup({[list(group) for group in self._groups]})"


def _rank(value: object) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < 0:
        raise TypeError(value)
    return int(value)
