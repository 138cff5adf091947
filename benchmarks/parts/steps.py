"""Quantizing SmolLM2-135M with the steps."""

from collections.abc import Iterator

from harness import Bench, Row

NEEDS = ["text", "other_text"]
PEER = "llm-compressor"


def rows(bench: Bench) -> Iterator[Row]:
    for preset in ("w8a8", "w4a16"):
        arguments = {"preset": preset, "text": bench.options.text, "other_text": bench.options.other_text}
        found = bench.in_turns("with_steps", {"wrapq": arguments, PEER: arguments})
        ours, theirs = found["wrapq"]["steps"], found[PEER]["steps"]
        yield Row(f"`{preset}`", "16 x 512 tokens", ours, PEER, theirs, 3, f"Quantizing to {preset}")
