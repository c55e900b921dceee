import os

import numpy as np
import torch
from safetensors.torch import save_file

from tests.support import rows_for


def values(*shape, start=0):
    return rows_for(start + np.arange(np.prod(shape[:-1])), shape[-1]).reshape(shape)


def tensor(*shape, start=0):
    return torch.from_numpy(values(*shape, start=start))


def save(tensors, path):
    path.parent.mkdir(exist_ok=True)
    (save_file if path.suffix == ".safetensors" else torch.save)(tensors, path)
    return path


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)
