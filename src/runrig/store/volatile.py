"""The store of `--registry=in_memory`."""

from runrig.store.interface import Writes


class VolatileStore:
    """Its owner has everything in memory already, and is to forget it on exit."""

    def load(self) -> dict[str, bytes]:
        return {}

    def commit(self, writes: Writes) -> None:
        pass

    def close(self) -> None:
        pass
