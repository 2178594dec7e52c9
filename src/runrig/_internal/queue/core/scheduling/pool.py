"""One role's offers on one agent, from which tasks take their resources."""

from msgspec.structs import replace

from runrig._internal.queue.core.model import inventory
from runrig._internal.queue.core.model.amounts import amounts_in, thousandths
from runrig._internal.queue.core.model.records import Shape, Volume
from runrig.wire import mesos


class Pool:
    def __init__(self, offers: list[mesos.Offer]) -> None:
        self.offers = offers
        self.agent_id, self.host = offers[0].agent_id.value, offers[0].hostname
        self.address = (offers[0].url.address.ip if offers[0].url else None) or self.host
        resources = [resource for offer in offers for resource in offer.resources]
        # Reservations first, since nobody else can use them.
        self._left = sorted(resources, key=lambda each: inventory.reserved_for(each) is None)
        self.free = amounts_in(resources)
        self.tasks: list[mesos.TaskInfo] = []
        self.launch_bytes = 0
        self._ports_taken: set[int] = set()

    def fits(self, shape: Shape, ports: tuple[int, ...]) -> bool:
        return (
            self.free.covers(shape.amounts)
            and inventory.matches(shape, self.host, self.offers[0].attributes)
            and all(map(self._volume, shape.volumes))
            and len(ports) == shape.ports
            and all(map(self._port, ports))
        )

    def take(self, shape: Shape, ports: tuple[int, ...]) -> tuple[mesos.Resource, ...]:
        self.free = self.free.minus(shape.amounts)
        taken = []
        for name, amount in zip(shape.amounts._fields, shape.amounts, strict=True):
            taken += self._take_scalar(name, amount)
        taken += map(self._take_volume, shape.volumes)
        for port in ports:
            source = self._port(port)
            assert source
            taken.append(replace(source, ranges=port_ranges((port,))))
            self._ports_taken.add(port)
        return tuple(taken)

    def _take_scalar(self, name: str, missing: int) -> list[mesos.Resource]:
        taken = []
        for position, source in enumerate(self._left):
            if source.name == name and (part := min(missing, there := thousandths(source))):
                missing -= part
                self._left[position] = _sized(source, there - part)
                taken.append(_sized(source, part))
        return taken

    def _take_volume(self, volume: Volume) -> mesos.Resource:
        source = self._volume(volume)
        assert source
        if not source.shared:
            self._left.remove(source)
        return source

    def _volume(self, volume: Volume) -> mesos.Resource | None:
        here = volume.host in (None, self.host)
        return inventory.find_volume(self._left, volume) if here else None

    def _port(self, port: int) -> mesos.Resource | None:
        for source in () if port in self._ports_taken else self._left:
            if any(port in span for span in inventory.port_spans([source])):
                return source
        return None


def port_ranges(ports: tuple[int, ...]) -> mesos.Value.Ranges:
    return mesos.Value.Ranges(tuple(mesos.Value.Range(port, port) for port in ports))


def _sized(resource: mesos.Resource, amount: int) -> mesos.Resource:
    return replace(resource, scalar=mesos.Value.Scalar(amount / 1000))
