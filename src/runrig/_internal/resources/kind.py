"""What a resource is, apart from how much of it there is."""

from __future__ import annotations

import weakref
from typing import Any

from runrig.wire import mesos

Reservations = tuple[mesos.Resource.ReservationInfo, ...]

_known: weakref.WeakValueDictionary[tuple[Any, ...], ResourceKind] = weakref.WeakValueDictionary()


class ResourceKind:
    """A resource's name, type, reservations and disk details. Amounts of one kind add up.

    Get one from `of`. Equal kinds are one object, so they hash and compare quickly.
    """

    __slots__ = (
        "__weakref__",
        "disk",
        "name",
        "reservations",
        "revocable",
        "role",
        "shared",
        "size",
        "type",
    )

    name: str
    type: mesos.ValueType
    reservations: Reservations
    role: str | None  # The role that it is reserved for.
    disk: mesos.Resource.DiskInfo | None
    size: int  # 0, except for what cannot be divided: a volume or a MOUNT disk.
    shared: bool
    revocable: bool

    @classmethod
    def of(
        cls,
        name: str,
        type: mesos.ValueType = "SCALAR",
        reservations: Reservations = (),
        disk: mesos.Resource.DiskInfo | None = None,
        size: int = 0,
        *,
        shared: bool = False,
        revocable: bool = False,
    ) -> ResourceKind:
        """Return the one object for this kind. `size` is ignored for what can be divided."""
        whole = disk and (disk.persistence or (disk.source and disk.source.type == "MOUNT"))
        key = (name, type, reservations, disk, size if whole else 0, shared, revocable)
        if (kind := _known.get(key)) is None:
            kind = _known[key] = cls()
            kind.name, kind.type, kind.reservations, kind.disk, kind.size = key[:5]
            kind.shared, kind.revocable = shared, revocable
            kind.role = reservations[-1].role if reservations else None
        return kind

    @property
    def volume_id(self) -> str | None:
        """The persistence id, if it is a volume."""
        return self.disk.persistence.id if self.disk and self.disk.persistence else None

    @property
    def source(self) -> mesos.Resource.DiskInfo.Source | None:
        """The PATH or MOUNT disk that it is on, if any."""
        return self.disk.source if self.disk else None

    def with_reservations(self, reservations: Reservations) -> ResourceKind:
        return ResourceKind.of(
            self.name,
            self.type,
            reservations,
            self.disk,
            self.size,
            shared=self.shared,
            revocable=self.revocable,
        )

    def with_size(self, size: int) -> ResourceKind:
        return ResourceKind.of(
            self.name, self.type, self.reservations, self.disk, size, shared=self.shared
        )

    def underlying_disk(self) -> ResourceKind:
        """Return the kind of disk that this volume is made of."""
        disk = mesos.Resource.DiskInfo(source=self.source) if self.source else None
        return ResourceKind.of(self.name, self.type, self.reservations, disk, self.size)

    def identity(self) -> tuple[Any, ...]:
        """Return what Mesos compares: not the order of labels, nor where a task mounts a volume."""
        stack = tuple(
            (r.type, r.role, r.principal, frozenset(r.labels.labels if r.labels else ()))
            for r in self.reservations
        )
        traits = (self.source, self.volume_id, self.size, self.shared, self.revocable)
        return (self.name, self.type, stack, *traits)

    def __repr__(self) -> str:
        text = f"{self.name}({self.role})" if self.role else self.name
        if self.source:
            place = self.source.mount or self.source.path
            text += f"[{self.source.type}:{place.root if place else ''}]"
        if self.volume_id:
            text += f"[{self.volume_id}]"
        return text + "<SHARED>" * self.shared + "{REV}" * self.revocable
