"""The resources that the model users speak of."""

from msgspec.structs import replace

from runrig.wire import mesos

_Disk = mesos.Resource.DiskInfo


def scalar(name: str, amount: float) -> mesos.Resource:
    return mesos.Resource(name, "SCALAR", scalar=mesos.Value.Scalar(amount))


def reserved_disk(role: str, size: float) -> mesos.Resource:
    reservation = mesos.Resource.ReservationInfo("DYNAMIC", role)
    return replace(scalar("disk", size), reservations=(reservation,))


def volume(role: str, name: str, size: float) -> mesos.Resource:
    disk = _Disk(_Disk.Persistence(name), mesos.Volume(mode="RW", container_path=name))
    return replace(reserved_disk(role, size), disk=disk)
