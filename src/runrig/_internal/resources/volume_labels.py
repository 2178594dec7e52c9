"""The label on the reservations that `runrig volume` makes, and so may give back."""

from runrig._internal.resources.kind import Kind
from runrig.wire import mesos


def labels_for_volume(name: str) -> mesos.Labels:
    return mesos.Labels((mesos.Label("runrig.volume", name),))


def is_reserved_for_volume(kind: Kind, name: str) -> bool:
    return bool(kind.role) and kind.reservations[-1].labels == labels_for_volume(name)
