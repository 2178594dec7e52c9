"""Runrig, a fair-share cluster manager. `runrig.client` and `runrig.wire` are its Python API."""

__version__ = "0.1.0"
