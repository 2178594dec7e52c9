"""The job queue beside Slurm, HyperQueue and Dask: python -m benchmarks.peers PEER..."""
