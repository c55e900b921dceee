import numpy as np
import pytest
import torch

import actfeed

DATA = torch.arange(100.0)[:, None].repeat(1, 3)


def ids(batches):
    return [batch[:, 0].long().tolist() for batch in batches]


@pytest.mark.parametrize("data", [DATA, DATA.T.contiguous().T, DATA.bfloat16()])
def test_each_iteration_is_a_fresh_epoch_with_its_partial_batch(data):
    buffer = actfeed.TensorBuffer(data, 30)
    first, second = ids(buffer), ids(buffer)
    assert [len(batch) for batch in first] == [30, 30, 30, 10]
    assert sorted(np.concatenate(first)) == sorted(np.concatenate(second)) == list(range(100))
    assert first != second
    assert len(buffer) == 4


def test_steps_are_exactly_that_many_full_batches():
    steps = ids(actfeed.TensorBuffer(DATA, 30).iter_steps(7))
    assert [len(batch) for batch in steps] == [30] * 7
    assert len(set(np.concatenate(steps[:3]))) == len(set(np.concatenate(steps[3:6]))) == 90
    with pytest.raises(ValueError, match=r"\(101\).*100 rows"):
        actfeed.TensorBuffer(DATA, 101).iter_steps(1)


def test_a_subset_is_served_without_a_copy_of_the_data():
    data = DATA.clone()
    buffer = actfeed.TensorBuffer(data, 8, [7, 7, 2])
    data += 1
    assert sorted(ids(buffer)[0]) == [3, 8, 8]
    assert sorted(ids(actfeed.TensorBuffer(DATA, 8, DATA[:, 0] < 3))[0]) == [0, 1, 2]


def test_the_order_follows_its_seed_or_else_torchs():
    def run(global_seed, seed):
        torch.manual_seed(global_seed)
        return ids(actfeed.TensorBuffer(DATA, 30, seed=seed).iter_steps(5))

    assert run(0, None) == run(0, None) != run(1, None)
    assert run(0, 5) == run(1, 5) != run(0, 6)


@pytest.mark.parametrize(
    "arguments", [(DATA, 0), (DATA, 4, []), (DATA, 4, [100]), (DATA, 4, [True]), ([1.0], 4)]
)
def test_bad_input_is_refused(arguments):
    with pytest.raises(actfeed.errors.InvalidArgumentError):
        actfeed.TensorBuffer(*arguments)
