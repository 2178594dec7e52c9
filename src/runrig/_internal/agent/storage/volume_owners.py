"""Whose each persistent volume is, and so which tasks are given it.

The record is `WORK_DIR/meta/volumes/ROLE/ID`. A volume that names no user there, as one from an
earlier release, belongs to whoever owns its directory.
"""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import msgspec

from runrig._internal.agent.host.users import Account
from runrig._internal.agent.storage.volumes import (
    VolumeError,
    VolumeRefused,
    VolumeStorage,
    as_volume_error,
    make_durably,
    mode_of,
)
from runrig._internal.auth.local_users import name_of
from runrig._internal.base import syncing
from runrig._internal.resources import ResourceKind
from runrig._internal.resources.conversions import is_reserved_for_volume
from runrig.wire import mesos

# Who is given it besides its owner. "frameworks" is Mesos's rule: any task but a job's.
OpenTo = Literal["owner", "role", "frameworks"]


class VolumePolicy(msgspec.Struct, frozen=True):
    """The stored record of who may use a volume."""

    open_to: OpenTo
    user: str | None = None
    is_unclaimed: bool = False  # Its first user becomes its owner.


def initial_policy(ownership: mesos.VolumeOwnership | None, *, by_framework: bool) -> VolumePolicy:
    """Return a new volume's policy. What a framework made is not for the first job to name it."""
    if ownership is None:
        return VolumePolicy("frameworks", is_unclaimed=not by_framework)
    if ownership.for_role:
        return VolumePolicy("role")
    return VolumePolicy("owner", ownership.user, is_unclaimed=ownership.user is None)


class VolumeOwners:
    """Keeps each volume's policy, and decides by it which tasks may use the volume."""

    def __init__(self, work_dir: Path, storage: VolumeStorage) -> None:
        self._root, self._storage = work_dir / "meta" / "volumes", storage
        self._made_by_frameworks: set[Path] = set()  # For those without a record.

    def recover(self, total: Iterable[ResourceKind]) -> None:
        """Note which volumes frameworks made, which decides the policy of one without a record.

        `total` has each volume as it was created.
        """
        self._made_by_frameworks = {
            self._record(kind) for kind in total if kind.volume_id and not _was_made_by_cli(kind)
        }

    def create(self, volume: ResourceKind, policy: VolumePolicy, account: Account | None) -> None:
        """Record the policy of a volume that was just made. `account` is that of its user."""
        directory = self._storage.directory(volume)
        with as_volume_error("create", volume):
            if policy.is_unclaimed and set(os.listdir(directory)) - {"lost+found"}:
                policy = VolumePolicy(
                    policy.open_to
                )  # Data that has outlived a lost store keeps its owner.
            elif policy.open_to != "frameworks" and os.geteuid() == 0:
                self.hand_over(volume, account)  # A MOUNT disk may be its last user's, and open.
                directory.chmod(mode_of(volume))
            self._write(volume, policy)

    def forget(self, volume: ResourceKind) -> None:
        with as_volume_error("erase", volume):
            self._record(volume).unlink(missing_ok=True)

    def policy(self, volume: ResourceKind) -> VolumePolicy:
        record = self._record(volume)
        try:
            return msgspec.json.decode(record.read_bytes(), type=VolumePolicy)
        except FileNotFoundError:
            return VolumePolicy("frameworks" if record in self._made_by_frameworks else "owner")
        except (OSError, ValueError) as error:
            raise VolumeError(
                f"Cannot tell whose volume {volume.volume_id!r} is from {record}: {error}"
            ) from None

    def owner(self, volume: ResourceKind) -> str | None:
        """Return the volume's owner. None while it has had no user, and if it is its role's."""
        policy = self.policy(volume)
        if policy.is_unclaimed or policy.open_to == "role":
            return None
        return policy.user or name_of(self._uid_of(volume))

    def admit(
        self, volume: ResourceKind, user: str, account: Account | None, *, is_job: bool
    ) -> bool:
        """Raise VolumeRefused unless this task may use the volume.

        Return whether its directory is to be given to the task's user.
        """
        policy, uid = self.policy(volume), account.uid if account else os.geteuid()
        user = user or name_of(uid)
        if policy.is_unclaimed or policy.open_to == "role":
            return True
        if policy.open_to == "frameworks" and not is_job:
            return True
        is_owner = policy.user == user if policy.user else self._uid_of(volume) == uid
        if is_owner:
            return True
        if user == "root" and uid == 0:  # Root can reach it anyway, and takes it from nobody.
            return False
        raise VolumeRefused(
            f"Volume {volume.volume_id!r} belongs to {self.owner(volume)!r}, not to {user!r};"
            " only one that was created with --for-role is open to its whole role"
        )

    def claim(self, volume: ResourceKind, user: str, *, is_job: bool) -> None:
        """Make an admitted task's user the owner, if the volume has none yet."""
        policy = self.policy(volume)
        if policy.is_unclaimed and policy.open_to == "frameworks" and not is_job:
            self._write(volume, VolumePolicy("frameworks"))
        elif policy.is_unclaimed:
            self._write(volume, VolumePolicy("owner", user or name_of(os.geteuid())))

    def hand_over(self, volume: ResourceKind, account: Account | None) -> None:
        """Give the volume's directory to an account. The files in it keep their owners."""
        uid, gid = (account.uid, account.gid) if account else (os.geteuid(), os.getegid())
        if os.geteuid() == 0 and self._uid_of(volume) != uid:
            os.chown(self._storage.directory(volume), uid, gid)

    def _uid_of(self, volume: ResourceKind) -> int:
        with as_volume_error("find the owner of", volume):
            return self._storage.directory(volume).stat().st_uid

    def _record(self, volume: ResourceKind) -> Path:
        return self._root / str(volume.role).replace("/", " ") / str(volume.volume_id)

    def _write(self, volume: ResourceKind, policy: VolumePolicy) -> None:
        record = self._record(volume)
        make_durably(record.parent, 0o700)
        draft = self._root / f".{os.urandom(8).hex()}"
        try:
            draft.write_bytes(msgspec.json.encode(policy))
            syncing.sync(draft)
            draft.replace(record)
        finally:
            with contextlib.suppress(FileNotFoundError):
                draft.unlink()
        syncing.sync(record.parent)


def _was_made_by_cli(volume: ResourceKind) -> bool:
    """Whether `runrig volume create` made it, which labels it and makes its name its path."""
    name, place = str(volume.volume_id), volume.disk and volume.disk.volume
    is_named_so = bool(place and place.container_path == name and not volume.shared)
    return is_named_so or is_reserved_for_volume(volume, name)
