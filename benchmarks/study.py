"""Times the ranking of a language model's layers, and sets a searched mix beside uniform precision of its size."""

import argparse
import time
from pathlib import Path

import torch
import transformers
from accuracy import Judge, simulated, windows_of
from torch import Tensor, nn

import wrapq

ENDS = ["*.embed_tokens", "lm_head"]


def rank_layers(model: transformers.PreTrainedModel, calibration: list[Tensor], data: list[Tensor]) -> None:
    q = wrapq.quantize(model, wrapq.Recipe("w8a8", steps=[], skip=ENDS), calibration)
    layers = {name: name for name in (f"model.layers.{i}" for i in range(model.config.num_hidden_layers))}
    for label, worst in (("wrapq", 5), ("every layer on all the data", 0)):
        start = time.process_time()
        ranked = wrapq.sensitivity(q, data, layers, worst=worst)
        print(
            f"{label}: {time.process_time() - start:.1f} CPU seconds,",
            *(part.name for part in ranked[:5]),
            flush=True,
        )


def weight_bytes(model: nn.Module, weights: wrapq.Spec, data: list[Tensor]) -> int:
    recipe = wrapq.Recipe("w4a16", steps=[], skip=ENDS, weights=weights)
    return wrapq.study(
        model, recipe, None, data[:2], {"all": "*_proj"}, timed=False, max_loss=1e9
    ).everything.bytes


def search_mix(model: transformers.PreTrainedModel, text: list[Tensor], judge: Judge) -> None:
    calibration, data = text[:8], text[8:]
    uniform = wrapq.Recipe("w4a16", skip=ENDS, weights=wrapq.Spec("int4", group_size=32))
    size = weight_bytes(model, uniform.weights, data)
    start = wrapq.Recipe("w4a16", skip=ENDS, weights=wrapq.Spec("int4", group_size=64))
    found = wrapq.search(model, start, calibration, data, max_size=size)
    print(found)
    for label, recipe, used in (("uniform", uniform, size), ("searched", found.recipe, found.checked.bytes)):
        before, after, divergence = judge.measure(simulated(wrapq.quantize(model, recipe, calibration)))
        print(
            f"{label}: {used} bytes, perplexity {before:.3f} to {after:.3f}, KL {divergence:.4f}", flush=True
        )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("job", choices=["sensitivity", "search"])
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--evaluation", type=Path, required=True)
    parser.add_argument("--length", type=int, default=64, help="the tokens taken from each of 16 windows")
    arguments = parser.parse_args()
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    calibration, evaluation = (
        [ids[:, : arguments.length] for ids in windows_of(text, arguments.model)]
        for text in (arguments.calibration, arguments.evaluation)
    )
    if arguments.job == "sensitivity":
        rank_layers(model, calibration, evaluation)
    else:
        search_mix(model, calibration, Judge(model, evaluation))


if __name__ == "__main__":
    main()
