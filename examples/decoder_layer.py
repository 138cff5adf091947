"""Quantizes the first decoder layer of a language model, shows what that cost, and exports it."""

import argparse
import copy

import torch

import wrapq

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("checkpoint", help="a Hugging Face name or folder")
parser.add_argument("recipe", nargs="?", default="npu")
parser.add_argument("output", nargs="?", default="decoder_layer.onnx")
arguments = parser.parse_args()

model = wrapq.QuantTextModel.from_pretrained(arguments.checkpoint)
decoder = model.get_submodule(model.native.prefix)


@torch.no_grad()
def sample_inputs(options: wrapq.SamplingOptions) -> torch.Tensor:
    """The first layer reads the embeddings of the tokens."""
    return decoder.embed_tokens(wrapq.sample_text(model, options)).float()


calibration = sample_inputs(wrapq.SamplingOptions(samples=16, length=128, seed=0))
held_out = sample_inputs(wrapq.SamplingOptions(samples=2, length=64, seed=1))

# A copy of a layer works alone: it makes its own mask and RoPE tables.
layer = copy.deepcopy(decoder.get_submodule("layers.0"))
quantized = wrapq.prepare(layer, arguments.recipe)
wrapq.calibrate(quantized, calibration.split(1))
wrapq.convert(quantized)

print(wrapq.compare(layer, quantized, [held_out]))
written = wrapq.export_onnx(quantized, arguments.output, example=held_out)
print(f"Wrote {arguments.output} ({written.bytes} bytes)")
