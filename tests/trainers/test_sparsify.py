import pytest
import torch

sparsify = pytest.importorskip("sparsify", reason="needs the eai-sparsify package")

import actfeed  # noqa: E402
from examples.trainers import train_sparsify as example  # noqa: E402

STEPS = 300
SMALL = ["--steps", STEPS, "--expansion", 4, "--k", 6, "--lr", 3e-3]


def test_an_sae_gets_the_feeds_batches_and_its_features_can_be_ranked(
    run_example, spy, batches_of, acts, rows, tmp_path
):
    steps = spy(sparsify.SparseCoder, "forward", lambda coder, x, y: x)
    run_example(example, "late", "-o", tmp_path, *SMALL)
    assert torch.equal(torch.stack(steps), batches_of("late", range(STEPS)))

    sae, x = sparsify.SparseCoder.load_from_disk(tmp_path), rows["late"].float()
    result = sae(x, None)
    assert result.fvu < 0.1
    with actfeed.Feed(acts, arrays="late", dtype=torch.float32) as feed:
        top = actfeed.top_examples(feed, sae.encode, k=1, features=sae.num_latents)
    dense = torch.zeros(len(x), 128).scatter(1, result.latent_indices, result.latent_acts)
    torch.testing.assert_close(top.values[:, 0], dense.max(dim=0).values)


def test_a_transcoder_gets_the_same_rows_of_both_arrays(run_example, spy, batches_of, tmp_path):
    steps = spy(sparsify.SparseCoder, "forward", lambda coder, x, y: (x, y))
    run_example(example, "late", "--target", "early", "-o", tmp_path, *SMALL, "--steps", 20)
    for seen, array in zip(zip(*steps, strict=True), ("late", "early"), strict=True):
        assert torch.equal(torch.stack(seen), batches_of(array, range(20)))
    assert sparsify.SparseCoder.load_from_disk(tmp_path).W_skip.any()
