"""Shells of single layers, and a user's own modules."""

import pytest
import torch
from torch import nn

import wrapq


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("shell", "make", "shape"),
    [
        (wrapq.QuantLinear, lambda: nn.Linear(6, 5), (2, 3, 6)),
        (wrapq.QuantLinear, lambda: nn.Linear(6, 5, bias=False), (6,)),
        (wrapq.QuantConv, lambda: nn.Conv1d(4, 6, 3, stride=2, padding=1, groups=2), (2, 4, 9)),
        (
            wrapq.QuantConv,
            lambda: nn.Conv2d(3, 4, (2, 3), padding="same", padding_mode="reflect"),
            (2, 3, 6, 7),
        ),
        (wrapq.QuantConv, lambda: nn.Conv3d(2, 3, 2, dilation=2, padding="valid"), (1, 2, 4, 5, 6)),
        (wrapq.QuantConv, lambda: nn.ConvTranspose2d(3, 4, 3, stride=2, output_padding=1), (2, 3, 4, 5)),
        (wrapq.QuantLayerNorm, lambda: nn.LayerNorm((3, 6), eps=0.1), (2, 3, 6)),
        (wrapq.QuantLayerNorm, lambda: nn.LayerNorm(6, elementwise_affine=False), (2, 6)),
        (wrapq.QuantRMSNorm, lambda: nn.RMSNorm(6, eps=0.1), (2, 6)),
        (wrapq.QuantActivation, lambda: nn.GELU("tanh"), (2, 6)),
        (wrapq.QuantActivation, nn.SiLU, (2, 6)),
    ],
)
def test_a_shell_is_the_float_layer_until_converted(shell, make, shape, sqnr):
    layer, x = make(), torch.randn(shape)
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    q = wrapq.prepare(shell(layer), wrapq.Recipe(placement="everything", steps=[]))
    assert q.state_dict().keys() == layer.state_dict().keys()
    torch.testing.assert_close(q(x), layer(x))
    assert 25 < sqnr(layer(x), wrapq.convert(q)(x)) < 70


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 8, padding_idx=0)
        self.conv = nn.Conv1d(8, 8, 3, padding=1)
        self.norm = nn.BatchNorm1d(8)
        self.head = wrapq.QuantLinear(nn.Linear(8, 4))
        self.again = self.conv

    def forward(self, ids, gain=1.0, *, extras=None):
        x = self.again(self.norm(self.conv(self.table(ids).mT))).mT * gain
        if extras is not None:
            x = x + extras["shift"][0]
        return {"best": x.argmax(-1), "scores": self.head(x), "features": x}


def test_plain_layers_are_replaced_and_wrappers_copied():
    model = Mixed().eval()
    q = wrapq.prepare(model)
    assert [type(layer) for layer in (q.table, q.conv, q.norm)] == [
        wrapq.QuantEmbedding,
        wrapq.QuantConv,
        nn.BatchNorm1d,
    ]
    assert q.again is q.conv
    assert (q.conv.kernel_size, q.table.padding_idx, q.head.in_features) == ((3,), 0, 8)
    assert {name.partition(".")[0] for name in wrapq.quantizers(q)} == {"table", "conv", "head"}
    assert not wrapq.quantizers(model)
    assert q.head.weight.data_ptr() != model.head.weight.data_ptr()


@pytest.mark.parametrize("steps", [[], ["gptq"]], ids=str)
def test_arguments_that_are_no_tensors(steps):
    model, ids = Mixed().eval(), torch.randint(10, (2, 7))
    batches = [ids, (ids, 30.0), {"ids": ids, "extras": {"shift": [torch.tensor(-200.0)]}}]
    q = wrapq.prepare(model, wrapq.Recipe(steps=steps))
    wrapq.calibrate(q, batches)
    low, high = wrapq.quantizers(q)["head.input_quantizer"].range()
    torch.testing.assert_close(high, model(ids, 30.0)["features"].max())
    torch.testing.assert_close(low, model(ids)["features"].min() - 200)


def test_calibration_and_comparison_leave_no_trace(both_ways):
    model, ids = Mixed(), torch.randint(10, (2, 7))
    model.conv.eval()
    q = wrapq.quantize(model, wrapq.Recipe(**both_ways), ids)
    result = wrapq.compare(model, q, [ids])
    assert [result.name, *(other.name for other in result.others)] == ["scores", "features"]
    for each in (model, q):
        assert (each.training, each.norm.training, each.conv.training) == (True, True, False)
        assert each.norm.num_batches_tracked == 0


def test_a_compiled_model_still_rounds():
    x = torch.randn(4, 8)
    q = wrapq.quantize(nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2)), "w8a8", x)
    torch.testing.assert_close(torch.compile(q, backend="eager")(x), q(x))
