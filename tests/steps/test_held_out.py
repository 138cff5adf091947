"""Which data steps and the verdict are judged on."""

import warnings

import pytest
import torch
from hard_models import batches, features, harden, linear, notes, texts
from torch import nn

import wrapq

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.mark.parametrize("stub", [1, 3, 20])
def test_the_stub_that_ends_a_text_is_not_the_judge(stub, llama):
    q = wrapq.quantize(harden(llama), "w4a16", [*texts(6, 128).split(1), texts(1, stub)])
    assert wrapq.verdict(q).tokens == 128


def test_short_samples_are_held_out_until_they_make_enough_tokens(llama):
    verdict = wrapq.verdict(wrapq.quantize(llama, "w8a8", texts(64, 10)))
    assert (verdict.source, verdict.samples, verdict.tokens) == ("held_out", 13, 130)
    assert "So few tokens" not in str(verdict)


def test_a_verdict_on_few_tokens_says_so(llama):
    assert "So few tokens" in str(wrapq.verdict(wrapq.quantize(llama, "w8a8", texts(4, 5))))


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.usual, self.rare = linear(), linear(seed=7)

    def forward(self, x, is_rare):
        return self.rare(x) if is_rare else self.usual(x)


@pytest.mark.parametrize("reaching", [[0, 2, 4, 6], [7]], ids=["fitted samples", "the held-out sample"])
def test_a_layer_reached_only_by(reaching):
    data = [(x, torch.tensor(index in reaching)) for index, x in enumerate(batches(features))]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        q = wrapq.quantize(Routed(), "w4a8", data)
    assert notes(q, "gptq")["rare"].applied
