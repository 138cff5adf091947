"""Times wrapq on a GPU: its kernels, a converted Linear, and a whole text model."""

import argparse

import gpu_kernels
import gpu_models
import torch

PARTS = ["kernels", "linear", "model"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--layers", type=int, default=16, help="of the text model")
    parser.add_argument("--cpu", action="store_true", help="also run the steps on the CPU, which is slow")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {torch.get_num_threads()} threads")
    torch.manual_seed(0)
    with torch.no_grad():
        if "kernels" in arguments.parts:
            gpu_kernels.report(with_compiler=not arguments.no_compile)
        if "linear" in arguments.parts:
            gpu_models.report_linear()
        if "model" in arguments.parts:
            gpu_models.report_text_model(arguments.layers, arguments.cpu)


if __name__ == "__main__":
    main()
