import torch

import actfeed
from examples import train_cross_layer as example

LAYERS = (1, 2, 10)  # As text, these would sort differently.


def test_a_later_layer_is_predicted_from_an_earlier_and_never_the_reverse(tmp_path):
    torch.manual_seed(0)
    codes = torch.eye(8)[torch.randint(8, (3, 2000))]
    # Layer 10's output copies layer 1's input, and layer 1's copies layer 10's. Scales differ.
    with actfeed.Writer(tmp_path / "s") as writer:
        inputs = {f"h.{n}.mlp.input": n**3 * x for n, x in zip(LAYERS, codes, strict=True)}
        outputs = {f"h.{n}.mlp": y / n**3 + 5 for n, y in zip(LAYERS, codes.flip(0), strict=True)}
        writer.append(inputs | outputs)
    small = ["--steps=100", "--batch-size=128", "--features=16", "--k=2", "--lr=0.02"]
    example.main([str(tmp_path / "s"), "h.*.mlp.input", "h.*.mlp", "-o", str(tmp_path), *small])

    saved = torch.load(tmp_path / "transcoder.pt")
    model = example.CrossLayerTranscoder(3, 8, 8, 16, 2)
    model.load_state_dict(saved["model"])

    def scaled(arrays):
        factors = saved["factors"]
        return torch.stack([(arrays[n] - factors[n][0]) * factors[n][1] for n in arrays], dim=1)

    first, middle, last = (model(scaled(inputs)) - scaled(outputs)).square().mean(dim=(0, 2))
    assert first > 0.9
    assert max(middle, last) < 0.05
