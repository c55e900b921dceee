"""Prints the order in which SAELens's online buffer serves rows. It runs in that environment."""

import json
import sys

import torch
from sae_lens.training.mixing_buffer import mixing_buffer

rows, buffer_rows, batch_size, seed = map(int, sys.argv[1:])
torch.manual_seed(seed)
batches = mixing_buffer(buffer_rows, batch_size, iter(torch.arange(rows).split(batch_size)))
print(json.dumps([batch.tolist() for batch in batches]))
