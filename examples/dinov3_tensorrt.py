"""Quantizes DINOv3 in the layout that TensorRT fuses, with ranges from a histogram.

Without arguments it runs on a narrow model with random weights and on noise, which gives the same layout.
"""

import argparse
from pathlib import Path

import torch
import transformers
from PIL import Image

import wrapq


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", help="a Hugging Face name or folder, such as facebook/dinov3-vitb16-pretrain-lvd1689m"
    )
    parser.add_argument("--images", type=Path, help="a folder of calibration images, for --model")
    parser.add_argument("-o", "--output", type=Path, default=Path("dinov3.onnx"))
    arguments = parser.parse_args()
    if bool(arguments.model) != bool(arguments.images):
        parser.error("--model and --images go together")

    if arguments.model:
        model = transformers.AutoModel.from_pretrained(arguments.model, dtype=torch.float32)
        processor = transformers.AutoImageProcessor.from_pretrained(arguments.model)
        paths = sorted(
            path
            for path in arguments.images.iterdir()
            if path.suffix.lower() in Image.registered_extensions()
        )
        if len(paths) < 2:
            parser.error(f"'{arguments.images}' holds fewer than two images")
        batches = [processor(Image.open(path).convert("RGB"), return_tensors="pt") for path in paths[:129]]
    else:
        torch.manual_seed(0)
        config = transformers.DINOv3ViTConfig(
            hidden_size=64, intermediate_size=256, num_attention_heads=2, image_size=64
        )
        model = transformers.DINOv3ViTModel(config)
        batches = [{"pixel_values": torch.randn(4, 3, 64, 64)} for _ in range(9)]
    *calibration, held_out = batches

    recipe = wrapq.Recipe(
        "w8a8",
        target="tensorrt",
        steps=[],
        skip=["*.patch_embeddings*"],
        inputs=wrapq.Spec("int8", observer="percentile"),
    )
    q = wrapq.quantize(model.eval(), recipe, calibration)
    print(wrapq.compare(model, q, [held_out]))
    wrapq.export_onnx(q, arguments.output, example=held_out)
    print(wrapq.inspect(arguments.output))


if __name__ == "__main__":
    main()
