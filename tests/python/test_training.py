"""Quantization-aware training."""

import copy
import re
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from test_as_a_module import IDS, build

import wrapq

FOUR_BITS = {"weights": "int4", "tables": "int4", "inputs": "uint4"}


@pytest.fixture
def q(both_ways):
    return wrapq.quantize(build(), wrapq.Recipe(**FOUR_BITS, **both_ways), IDS.split(2))


def train(q, steps, optimizer=None):
    optimizer = optimizer or torch.optim.Adam(q.parameters(), 3e-3)
    with torch.no_grad():
        wanted = build()(IDS)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = F.mse_loss(q(IDS), wanted)
        loss.backward()
        optimizer.step()
    return loss.item()


def test_training_starts_from_the_codes_that_there_are(q):
    weights = {name: each for name, each in wrapq.quantizers(q).items() if each.has_codes}
    before = {name: each.codes() for name, each in weights.items()}
    wrapq.begin_training(q)
    wrapq.end_training(q)
    for name, each in weights.items():
        assert torch.equal(each.codes(), before[name]), name


def test_weights_and_scales_learn(q, sqnr):
    scales = {name: each.scale.clone() for name, each in wrapq.quantizers(q).items()}
    names = [name for name, _ in q.named_parameters()]
    gains = wrapq.begin_training(q)
    assert len(gains) == len(scales) == len(list(q.parameters())) - len(names)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert train(q, 1) > 1.3 * train(q, 40)
        assert all(parameter.grad.any() for parameter in q.parameters() if parameter.requires_grad)
        with torch.no_grad():
            trained = q(IDS)
            assert sqnr(trained, wrapq.end_training(q)(IDS)) > 25
    assert [name for name, _ in q.named_parameters()] == names
    assert not any(torch.equal(each.scale, scales[name]) for name, each in wrapq.quantizers(q).items())


def test_a_model_quantized_in_inference_mode_trains():
    model = build()
    with torch.inference_mode():
        q = wrapq.quantize(model, wrapq.Recipe(**FOUR_BITS), IDS.split(2))
    wrapq.begin_training(q)
    assert train(q, 1) > train(q, 40)


def test_scales_can_stay_fixed(q):
    scale = wrapq.quantizers(q)["subclass.weight_quantizer"].scale.clone()
    assert wrapq.begin_training(q, learn_scales=False) == []
    assert train(q, 1) > train(q, 40)
    assert torch.equal(wrapq.quantizers(wrapq.end_training(q))["subclass.weight_quantizer"].scale, scale)


def test_training_goes_on_from_a_copy_or_a_state_dict(q):
    gains = wrapq.begin_training(q)
    train(q, 3)
    state, twin, loaded = copy.deepcopy(q.state_dict()), copy.deepcopy(q), wrapq.prepare(build(seed=1))
    loaded.load_state_dict(state)
    expected = train(q, 3)
    q.load_state_dict(state)
    assert set(gains) <= set(q.parameters())
    assert [train(each, 3) for each in (q, twin, loaded)] == [expected] * 3


def test_a_decoder_trains(llama, make_ids, tmp_path):
    ids = make_ids(8)
    q = wrapq.quantize(llama, "w4a16", ids)
    wrapq.begin_training(q)
    optimizer = torch.optim.Adam(q.parameters(), 2e-3)
    first = q(ids, labels=ids).loss.item()
    for _ in range(10):
        optimizer.zero_grad()
        q(ids, labels=ids).loss.backward()
        optimizer.step()
    wrapq.save(wrapq.end_training(q), tmp_path)
    with torch.no_grad():
        assert wrapq.load(tmp_path, llama)(ids, labels=ids).loss == q(ids, labels=ids).loss < 0.9 * first


def test_misuse(q, tmp_path):
    with pytest.raises(wrapq.Error, match="not converted"):
        wrapq.begin_training(wrapq.prepare(build()))
    with pytest.raises(wrapq.Error, match="not in training"):
        wrapq.end_training(q)
    gains = wrapq.begin_training(q)
    with pytest.raises(wrapq.Error, match="already"):
        wrapq.begin_training(q)
    with pytest.raises(wrapq.Error, match="end_training first"):
        wrapq.save(q, tmp_path)
    with pytest.raises(wrapq.Error, match="end_training first"):
        wrapq.export_onnx(q, tmp_path / "model.onnx", IDS)
    gains[0].data.fill_(torch.nan)
    with pytest.raises(wrapq.Error, match=r"table\.weight_quantizer.*diverged"):
        wrapq.end_training(q)


def test_the_example_wins_back_half_of_what_rounding_loses():
    example = Path(__file__).parents[2] / "examples" / "training.py"
    output = subprocess.run([sys.executable, example], capture_output=True, text=True, check=True).stdout
    original, rounded, trained = map(float, re.findall(r"([\d.]+)% right", output))
    assert original - rounded > 3
    assert trained - rounded >= (original - rounded) / 2
