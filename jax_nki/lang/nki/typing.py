"""`nki.typing`: annotations for a kernel's arguments. Nothing checks them."""

from __future__ import annotations


class tensor:
    """Written `tensor` or `tensor[128, 512]`."""

    def __class_getitem__(cls, shape: object) -> type[tensor]:
        return cls


class mutable_tensor(tensor):
    """A tensor that the kernel writes to."""
