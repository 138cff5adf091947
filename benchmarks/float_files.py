"""Float ONNX files as their users make them, each with batches to calibrate on and others to evaluate on."""

from pathlib import Path

import numpy as np
import onnx
import onnx.version_converter
import torch
import transformers
from torch import Tensor, nn

import wrapq
from wrapq import hub

Feeds = list[dict[str, Tensor]]
Case = tuple[Path, Feeds, Feeds]
IMAGES, SENTENCES = 32, 128


def stored_feeds(feeds: Feeds, folder: Path) -> Path:
    arrays = {
        f"{index}/{name}": tensor.numpy() for index, feed in enumerate(feeds) for name, tensor in feed.items()
    }
    np.savez(folder / "feeds.npz", **arrays)
    return folder / "feeds.npz"


def _export(model: nn.Module, size: int, file: Path) -> None:
    options = {"input_names": ["pixel_values"], "dynamic_shapes": [{0: "batch"}], "opset_version": 18}
    torch.onnx.export(
        model.eval(), (torch.randn(2, 3, size, size),), file, external_data=False, verbose=False, **options
    )


def _halves(file: Path, feeds: Feeds) -> Case:
    return file, feeds[: len(feeds) // 2], feeds[len(feeds) // 2 :]


def tiny_network(folder: Path) -> Case:
    layers = [
        nn.Conv2d(3, 16, 3),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, 2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 14 * 14, 10),
    ]
    _export(nn.Sequential(*layers), 32, folder / "tiny.onnx")
    return _halves(
        folder / "tiny.onnx", [{"pixel_values": torch.randn(1, 3, 32, 32)} for _ in range(2 * IMAGES)]
    )


def sentence_model(name: str, sentences: Path, folder: Path) -> Case:
    # ONNX Runtime's quantizer writes an invalid file from the published opset.
    file = folder / f"{Path(name).name}.onnx"
    onnx.save(onnx.version_converter.convert_version(onnx.load(hub.onnx_file(name)), 13), file)
    return _halves(file, list(wrapq.read_batches(sentences, file, samples=2 * SENTENCES, tokenizer=name)))


class _Pooled(nn.Module):
    """Gives a classifier's logits, or else the embedding."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = getattr(
            transformers, transformers.AutoConfig.from_pretrained(name).architectures[0]
        ).from_pretrained(name)

    def forward(self, pixel_values: Tensor) -> Tensor:
        outputs = self.model(pixel_values)
        return outputs.logits if "logits" in outputs else outputs.pooler_output


def image_model(name: str, images: Path, folder: Path) -> Case:
    file = folder / f"{Path(name).name}.onnx"
    if not file.exists():
        _export(_Pooled(name), 224, file)
    return _halves(file, list(wrapq.read_batches(images, file, samples=2 * IMAGES, preprocessor=name)))


def long_chain(nodes: int, folder: Path) -> Case:
    """Residual layers of 16 channels, five nodes each."""
    random, lines, weights = np.random.default_rng(0), [], []
    for i in range(nodes // 5):
        lines.append(
            f"m{i} = MatMul(x{i}, w{i}) a{i} = Add(m{i}, b) r{i} = Relu(a{i}) "
            f"s{i} = Add(r{i}, x{i}) x{i + 1} = Tanh(s{i})"
        )
        weights.append(
            onnx.numpy_helper.from_array(random.standard_normal((16, 16), np.float32) / 4, f"w{i}")
        )
    header = (
        f'<ir_version: 8, opset_import: ["": 17]> chain (float[N, 16] x0) => (float[N, 16] x{len(lines)})'
    )
    model = onnx.parser.parse_model(f"{header} {{ {' '.join(lines)} }}")
    model.graph.initializer.extend([*weights, onnx.numpy_helper.from_array(np.zeros(16, np.float32), "b")])
    onnx.save(model, folder / "chain.onnx")
    return _halves(folder / "chain.onnx", [{"x0": torch.randn(64, 16)} for _ in range(8)])
