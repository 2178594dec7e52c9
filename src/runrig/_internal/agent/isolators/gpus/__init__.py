"""NVIDIA GPUs: finding them, watching their health, and giving each task its own.

Start at `isolator`. `inventory` is the record of the GPUs, which `discovery` fills at the start and
`monitor` keeps true, both by asking `nvml`. `cdi` and `device_files` make them usable, and
`activity` has how busy they are.
"""
