"""Times a language model in wrapq beside the same model in float32 in transformers."""

import argparse

import torch
import transformers

import wrapq
from wrapq.timing import interleaved

LENGTH = 512


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hugging Face name or folder")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    # What the tokens say does not change the time.
    batches = torch.randint(
        model.config.vocab_size, (4, 1, LENGTH), generator=torch.Generator().manual_seed(0)
    )
    ids = batches[0]
    converted = wrapq.quantize(model, "w8a8", list(batches))
    observing = wrapq.prepare(model, wrapq.Recipe("w8a8", steps=[]))
    seconds = interleaved(
        {
            "float": lambda: model(ids, use_cache=False),
            "float without the head": lambda: model.model(ids, use_cache=False),
            "converted w8a8": lambda: converted(ids, use_cache=False),
            "min/max calibration": lambda: wrapq.calibrate(observing, [ids]),
        },
        arguments.rounds,
    )
    print(f"| {LENGTH} tokens | Seconds | Speed beside float |\n|---|---|---|")
    for name, own in seconds.items():
        print(f"| {name} | {own:.3f} | {seconds['float'] / own:.2f}x |")


if __name__ == "__main__":
    main()
