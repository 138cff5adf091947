"""Architectures that wrapq has no code for go from float to a file."""

import warnings

import pytest
import torch
from architectures import ARCHITECTURES
from onnx_files import export

import wrapq
from wrapq.batches import tensors_in

# With random weights, any rounding reorders the queries that the model picks.
BEFORE_RANKING = {"grounding_dino": "encoder_last_hidden_state_vision"}
# torch.onnx.export has no `cummax`, so it cannot export this in float either.
NOT_EXPORTABLE = {"grounding_dino"}


@pytest.mark.parametrize("name", ARCHITECTURES)
@torch.no_grad()
def test_from_float_to_a_file(name, sqnr, tmp_path):
    torch.manual_seed(0)
    build, make_batch = ARCHITECTURES[name]
    model, batch = build().eval(), make_batch(3)
    expected = tensors_in(model(**batch))
    lead = BEFORE_RANKING.get(name, next(iter(expected)))

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*stay in float")
        q = wrapq.prepare(model, "w8a8")
        wrapq.calibrate(q, [make_batch(4) for _ in range(8)])
        with wrapq.DisabledScope(wrapq.quantizers(q)):
            assert sqnr(expected[lead], tensors_in(q(**batch))[lead]) > 80
        wrapq.convert(q)
    outputs = tensors_in(q(**batch))
    simulated = outputs[lead]
    assert 12 < sqnr(expected[lead], simulated) < 70

    if name in NOT_EXPORTABLE:
        return
    file = export(q, tmp_path, example=make_batch(2))
    in_file = dict(zip(outputs, file(**batch).values(), strict=True))
    actual = in_file[lead]
    # Far closer to the simulation than that is to the float model.
    assert sqnr(simulated, actual) > sqnr(expected[lead], simulated) + 6
    assert file.integer_products() + file.kernels()["QLinearConv"] >= 4
