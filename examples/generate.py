"""Continues a prompt with an exported language model, in ONNX Runtime and with the KV cache."""

import argparse
from collections.abc import Iterator

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

from wrapq import hub


def greedy_tokens(session: onnxruntime.InferenceSession, prompt: list[int], count: int) -> Iterator[int]:
    """The first call reads the whole prompt, with an empty past. Each later one reads one token."""
    past = {
        value.name: np.zeros((1, value.shape[1], 0, value.shape[3]), np.float32)
        for value in session.get_inputs()
        if value.name.startswith("past_key_values.")
    }
    outputs = ["logits", *(name.replace("past_key_values", "present") for name in past)]
    new, seen = prompt, 0
    for _ in range(count):
        end = seen + len(new)
        inputs = {
            "input_ids": np.array([new], np.int64),
            "attention_mask": np.ones((1, end), np.int64),
            "position_ids": np.arange(seen, end, dtype=np.int64)[None],
        }
        logits, *present = session.run(outputs, inputs | past)
        past = dict(zip(past, present, strict=True))
        new, seen = [int(logits[0, -1].argmax())], end
        yield new[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="the ONNX file, exported without a fixed length")
    parser.add_argument("model", help="the Hugging Face name or folder that it came from, for the tokenizer")
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--tokens", type=int, default=24, help="the most tokens to add")
    arguments = parser.parse_args()

    tokenizer = Tokenizer.from_file(str(hub.tokenizer_file(arguments.model)))
    endings = hub.text_config(arguments.model).eos_tokens
    prompt = tokenizer.encode(arguments.prompt).ids
    tokens = list(prompt)
    for token in greedy_tokens(onnxruntime.InferenceSession(arguments.file), prompt, arguments.tokens):
        if token in endings:
            break
        tokens.append(token)
    print(tokenizer.decode(tokens))


if __name__ == "__main__":
    main()
