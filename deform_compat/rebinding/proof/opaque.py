"""Stand-ins about which their code may learn nothing, or only what a proof can vouch for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NoReturn


class UnprovedError(Exception):
    """Their code did something that is no part of plain attention. The text says what."""


class Opaque:
    """Any use ends the proof. An operator that is missing here ends it with a ``TypeError``."""

    def __init__(self, label: str, real_type: type | None = None) -> None:
        self.label = label  # What the report calls it.
        self.real_type = real_type  # What ``isinstance`` is told. With None, it may not ask.

    def __getattr__(self, attribute: str) -> NoReturn:
        raise UnprovedError(f"it uses `{attribute}` of {self.label}")

    def refuse(self, *others: object) -> NoReturn:
        raise UnprovedError(f"it depends on {self.label}")

    # Python would answer these itself, and perhaps not as the real object does.
    __bool__ = __eq__ = __hash__ = __repr__ = __format__ = refuse
    __lt__ = __le__ = __gt__ = __ge__ = __index__ = __float__ = __call__ = refuse

    def refuse_a_write(self, *others: object) -> NoReturn:
        raise UnprovedError(f"it changes {self.label} in place")

    # Python would fall back on the plain operators, and hide the write.
    __iadd__ = __isub__ = __imul__ = __itruediv__ = __setitem__ = refuse_a_write


class ReadOnlyList(Opaque):
    """Stands for a list, a tuple or a tensor of sizes that belongs to the caller."""

    def __init__(self, label: str, members: Sequence[object], real_type: type | None) -> None:
        super().__init__(label, real_type)
        self.members = list(members)

    def __len__(self) -> int:
        return len(self.members)

    def __iter__(self) -> Iterator[object]:
        return iter(self.members)

    def __getitem__(self, index: int) -> object:
        return self.members[index]

    def __bool__(self) -> bool:  # type: ignore[override]
        if self.real_type not in (list, tuple):  # A tensor's truth depends on its numbers.
            self.refuse()
        return bool(self.members)

    def tolist(self) -> list[object]:
        return [
            member.tolist() if isinstance(member, ReadOnlyList) else member
            for member in self.members
        ]


class Device(Opaque):
    """The one device of all the call's tensors. Only its type is known."""

    def __init__(self, device_type: str) -> None:
        super().__init__("the device")
        self.type = device_type
