"""Quantizes a whole language model, shows what that cost, and exports it."""

import argparse

import wrapq

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("checkpoint", help="a Hugging Face name or folder")
parser.add_argument("recipe", nargs="?", default="npu")
parser.add_argument("output", nargs="?", default="text_model.onnx")
arguments = parser.parse_args()

model = wrapq.QuantTextModel.from_pretrained(arguments.checkpoint)
calibration = wrapq.sample_text(model, wrapq.SamplingOptions(samples=16, length=128, seed=0))
held_out = wrapq.sample_text(model, wrapq.SamplingOptions(samples=2, length=64, seed=1))

quantized = wrapq.prepare(model, arguments.recipe)
wrapq.calibrate(quantized, calibration.split(1))
wrapq.convert(quantized)

print(wrapq.compare(model, quantized, [held_out]))
written = wrapq.export_onnx(quantized, arguments.output)
print(f"Wrote {arguments.output} ({written.bytes} bytes)")
