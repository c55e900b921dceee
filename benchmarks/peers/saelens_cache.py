"""Times SAELens's cache runner for `benchmarks.harvest`. It runs in SAELens's environment.

Its argument is a folder with `job.json`. It adds `result.json`, and the tokens that were cached.
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import sae_lens
import torch


def _cache(job: dict[str, Any], wrapper: str, hook: str) -> tuple[float, np.ndarray]:
    """The seconds that it takes once the model is loaded and warm, and the tokens."""
    with tempfile.TemporaryDirectory() as cache:
        config = sae_lens.CacheActivationsRunnerConfig(
            dataset_path="documents",
            model_name=job["model"],
            model_class_name=wrapper,
            model_batch_size=job["batch_size"],
            hook_name=hook,
            d_in=job["width"],
            training_tokens=job["rows"],
            context_size=job["context"],
            new_cached_activations_path=cache,
            # It always fills a whole buffer, so one that is larger would count against it.
            buffer_size_gb=(job["rows"] * job["width"] * 4 + 1) / 1e9,
            shuffle=False,
            device="cpu",
        )
        documents = datasets.Dataset.from_dict({"text": job["documents"]})
        runner = sae_lens.CacheActivationsRunner(config, override_dataset=documents)
        runner.activations_store.get_activations(
            torch.zeros(job["batch_size"], job["context"], dtype=torch.long)
        )
        started = time.perf_counter()
        cached = runner.run()
        return time.perf_counter() - started, np.ravel(cached["token_ids"][:])


def main(folder: Path) -> None:
    job = json.loads((folder / "job.json").read_text())
    seconds = {}
    for wrapper, hook in job["hooks"].items():
        seconds[wrapper], tokens = _cache(job, wrapper, hook)
        np.save(folder / f"{wrapper}.npy", tokens)
    (folder / "result.json").write_text(json.dumps(seconds))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
