"""Measures what presets cost a language model, against the same model in float32 in transformers."""

import argparse
import math
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers
from tools.language import LENGTH, windows_of
from torch import Tensor, nn

import wrapq

Forward = Callable[[Tensor], Tensor]


class Judge:
    """Keeps the float model's last hidden states, which are a hundredth the size of its logits."""

    def __init__(self, model: transformers.PreTrainedModel, windows: list[Tensor]) -> None:
        self.head = model.lm_head
        self.cases = [(ids, model.model(ids, use_cache=False).last_hidden_state) for ids in windows]

    def measure(self, forward: Forward) -> tuple[float, float, float]:
        """The float model's perplexity, that of `forward`, and the KL divergence between them."""
        sums = torch.zeros(3, dtype=torch.float64)
        for ids, hidden in self.cases:
            expected, actual = (
                logits[0, :-1].log_softmax(-1) for logits in (self.head(hidden), forward(ids))
            )
            losses = [nn.functional.nll_loss(side, ids[0, 1:]) for side in (expected, actual)]
            sums += torch.stack([*losses, (expected - actual).mul_(expected.exp_()).sum(-1).mean()])
        float_loss, loss, divergence = (sums / len(self.cases)).tolist()
        return math.exp(float_loss), math.exp(loss), divergence


def simulated(model: nn.Module) -> Forward:
    return lambda ids: model(ids, use_cache=False).logits


def exported(model: nn.Module) -> Forward:
    """Runs the model's file in ONNX Runtime, with default options."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.onnx"
        wrapq.export_onnx(model, path)
        session = onnxruntime.InferenceSession(path)
    constant = {
        value.name: np.zeros((1, value.shape[1], 0, value.shape[3]), np.float32)
        for value in session.get_inputs()
        if value.name.startswith("past_key_values.")
    }
    constant |= {"attention_mask": np.ones((1, LENGTH), np.int64), "position_ids": np.arange(LENGTH)[None]}
    return lambda ids: torch.from_numpy(session.run(["logits"], constant | {"input_ids": ids.numpy()})[0])


def served(model: nn.Module) -> Forward:
    """Runs the model's checkpoint in transformers."""
    with tempfile.TemporaryDirectory() as folder:
        wrapq.export_checkpoint(model, folder)
        return simulated(transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hugging Face name or folder")
    parser.add_argument("presets", nargs="+", metavar="PRESET")
    parser.add_argument("--evaluation", type=Path, required=True, help="a text file")
    parser.add_argument("--calibration", type=Path, help="a text file (default: the model writes its own)")
    parser.add_argument("--float-ends", action="store_true", help="leave the embedding and the head in float")
    parser.add_argument("--export", action="store_true", help="also measure what is written for the target")
    parser.add_argument("--target", choices=["onnxruntime", "compressed-tensors"], default="onnxruntime")
    arguments = parser.parse_args()

    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    judge = Judge(model, windows_of(arguments.evaluation, arguments.model))
    if arguments.calibration:
        batches = windows_of(arguments.calibration, arguments.model)
    else:
        batches = list(wrapq.sample_text(wrapq.QuantTextModel(model)).split(1))
    skip = ["*.embed_tokens", "lm_head"] if arguments.float_ends else []
    shipped = served if arguments.target == "compressed-tensors" else exported
    print("| Preset | Seconds | Float | Perplexity | Rise | KL | File |\n|---|---|---|---|---|---|---|")
    for name in arguments.presets:
        started = time.perf_counter()
        quantized = wrapq.quantize(model, wrapq.Recipe(name, target=arguments.target, skip=skip), batches)
        seconds = time.perf_counter() - started
        reference, perplexity, divergence = judge.measure(simulated(quantized))
        in_file = f"{judge.measure(shipped(quantized))[1]:.3f}" if arguments.export else ""
        print(
            f"| `{name}` | {seconds:.1f} | {reference:.3f} | {perplexity:.3f} | "
            f"{perplexity / reference - 1:+.2%} | {divergence:.4f} | {in_file} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
