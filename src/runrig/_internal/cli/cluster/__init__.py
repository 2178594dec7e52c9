"""The commands with which an operator sets up and manages a cluster.

Most reach the master through `operator`. `overview` is the cluster's part of `runrig status`.
"""
