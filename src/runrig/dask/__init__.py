"""Dask on Runrig. It needs the extra: pip install 'runrig[dask]'."""

import importlib.util

if importlib.util.find_spec("distributed") is None:
    raise ModuleNotFoundError("runrig.dask needs Dask: pip install 'runrig[dask]'")

from runrig.dask._cluster import RunrigCluster

__all__ = ["RunrigCluster"]
