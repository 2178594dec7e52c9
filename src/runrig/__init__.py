"""Runrig, a fair-share cluster manager.

Its Python API is `runrig.jobs` and `runrig.dask` for running jobs, and `runrig.client` with
`runrig.wire` for frameworks and operators.
"""

__version__ = "0.1.0"
