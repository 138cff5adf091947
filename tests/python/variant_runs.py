"""Running `wrapq variants`, and a small merged decoder to run it on."""

import json

import numpy as np
from small_models import uniform, write_graph

from wrapq.cli import main

FLAT = ["--input_folder", "in", "--output_folder", "out"]
QUICK = [*FLAT, "--skip_onnxslim", "--modes"]


def run_variants(capsys, *arguments, status=0):
    capsys.readouterr()
    found = main(["variants", *arguments, "--json"])
    printed = capsys.readouterr()
    assert found == status, printed
    return json.loads(printed.out, parse_constant=lambda name: 1 / 0)


def refusal_of(capsys, *arguments):
    capsys.readouterr()
    assert main(["variants", *arguments]) == 2
    printed = capsys.readouterr()
    assert not printed.out
    (line,) = printed.err.splitlines()
    return line


def by_mode(result, source=0):
    return {variant["mode"]: variant for variant in result["sources"][source]["variants"]}


def write_merged_decoder(path, gain_with_past=1):
    """As optimum writes one: an If whose branches read the same weights."""
    text = """(int64[batch_size, sequence_length] input_ids, int64[batch_size, total] attention_mask,
               float[batch_size, past_sequence_length, 64] "past_key_values.0.key", bool[1] use_cache_branch)
        => (float[batch_size, sequence_length, 32] logits, float[batch_size, total, 64] "present.0.key") {
        logits, "present.0.key" = If(use_cache_branch) <
            then_branch = cached () => (float[batch_size, sequence_length, 32] l1, float[batch_size, total, 64] p1) {
                e1 = Gather(table, input_ids)  k1 = MatMul(e1, wk)
                joined = Concat<axis = 1>("past_key_values.0.key", k1)
                kept = Cast<to = 1>(attention_mask)  column = Unsqueeze(kept, last)  p1 = Mul(joined, column)
                raw = MatMul(k1, head)  l1 = Mul(raw, gain) },
            else_branch = fresh () => (float[batch_size, sequence_length, 32] l0, float[batch_size, total, 64] p0) {
                e0 = Gather(table, input_ids)  p0 = MatMul(e0, wk)  l0 = MatMul(p0, head) }> }"""
    weights = {"table": uniform(11, 64), "wk": uniform(64, 64) / 4, "head": uniform(64, 32) / 4}
    return write_graph(path, text, gain=np.float32([gain_with_past]), last=np.int64([2]), **weights)
