"""The package `mesos.v1`: messages that all the APIs share."""

from runrig.wire.mesos._cluster import *  # noqa: F403
from runrig.wire.mesos._common import *  # noqa: F403
from runrig.wire.mesos._containers import *  # noqa: F403
from runrig.wire.mesos._offers import *  # noqa: F403
from runrig.wire.mesos._resources import *  # noqa: F403
from runrig.wire.mesos._statistics import *  # noqa: F403
from runrig.wire.mesos._tasks import *  # noqa: F403
