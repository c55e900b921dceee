"""Tensors, devices, ranks and DataLoader workers, and the public classes that give tensors.

`pieces`, `team` and `files` import torch only when called, so that a writer can do without it.
"""
