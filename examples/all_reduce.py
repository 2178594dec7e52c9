"""A gang's ranks add up their numbers with PyTorch, on the CPU. torchrun needs no flags:

runrig run --nodes 2 -- torchrun all_reduce.py
"""

import sys

import torch
from torch import distributed

distributed.init_process_group("gloo")
rank, ranks = distributed.get_rank(), distributed.get_world_size()
total = torch.tensor([rank + 1])
distributed.all_reduce(total)
distributed.destroy_process_group()
print(f"rank {rank} of {ranks}: the sum is {total.item()}")
sys.exit(total.item() != ranks * (ranks + 1) // 2)
