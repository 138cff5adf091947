"""A script for the jobs that a bad file can crash. It reads a job as JSON, and leaves its answer in a file.

It imports nothing of wrapq's, so it starts without torch, and runs in any Python that has ONNX Runtime.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

# Folding a larger constant would copy a tied table, or spell out a mask for every position.
_MOST_FOLDED_BYTES = 1 << 20
_REASON_END_CHARACTERS = 200


def version() -> str:
    import onnxruntime

    return str(onnxruntime.__version__)


def check(model: str) -> None:
    import onnx

    onnx.checker.check_model(model, full_check=True)


def slim(model: str, output: str) -> None:
    import onnxslim

    # A MatMul that became a Gemm would escape --op_block_list.
    onnxslim.slim(model, output, skip_fusion_patterns=["FusionGemm"], size_threshold=_MOST_FOLDED_BYTES)


def unround(model: str, output: str) -> None:
    """Writes a twin of an 8-bit file, with the same codes and scales, whose activations are not rounded."""
    import onnx

    proto = onnx.load(model, format="protobuf")
    _unround(proto.graph, {})
    onnx.save(proto, output, format="protobuf", save_as_external_data=True)


def _unround(graph: Any, outer: dict[str, Any]) -> None:
    """`outer` has the DynamicQuantizeLinear nodes around the graph, by the names of their codes."""
    from onnx import TensorProto
    from onnx.helper import make_node

    roundings = outer | {
        node.output[0]: node for node in graph.node if node.op_type == "DynamicQuantizeLinear"
    }
    nodes = []
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _unround(attribute.g, roundings)
        codes, weight, zero, weight_zero = [*node.input, "", "", "", ""][:4]
        rounding = roundings.get(codes) if node.op_type == "MatMulInteger" else None
        if rounding is None or zero != rounding.output[2]:
            nodes.append(node)
            continue
        steps, stored, level, centred = (f"{node.output[0]}/unrounded_{index}" for index in range(4))
        nodes += [
            make_node("Div", [rounding.input[0], rounding.output[1]], [steps]),
            make_node("Cast", [weight], [stored], to=TensorProto.FLOAT),
            make_node("Cast", [weight_zero], [level], to=TensorProto.FLOAT)
            if weight_zero
            else make_node("Constant", [], [level], value_float=0.0),
            make_node("Sub", [stored, level], [centred]),
            make_node("MatMul", [steps, centred], node.output),
        ]
    graph.ClearField("node")
    graph.node.extend(nodes)
    graph.ClearField("value_info")


def run(
    model: str, names: list[str], choices: list[list[str]], folder: str, threads: int
) -> dict[str, object]:
    """Runs the first choice of .npz files that the model takes, and saves their outputs in `folder`."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    interface = {
        "inputs": {value.name: value.type for value in session.get_inputs()},
        "outputs": {value.name: value.type for value in session.get_outputs()},
    }
    outputs = [name for name, kind in interface["outputs"].items() if _holds_numbers(kind)]
    refusals = []
    for choice, files in enumerate(choices):
        try:
            for index, file in enumerate(files):
                with np.load(file) as arrays:
                    given = dict(zip(names, arrays.values(), strict=True))
                feed = {name: given[name] for name in interface["inputs"]}
                np.savez(Path(folder, f"{index}.npz"), *session.run(outputs, feed)[: len(outputs)])
        except Exception as error:  # The runtime's errors share no narrower base.
            refusals.append(_reason(error, model))
        else:
            return {"interface": interface, "choice": choice, "outputs": outputs}
    return {"interface": interface, "refusal": refusals[0]}


def _holds_numbers(kind: str) -> bool:
    return kind.startswith("tensor") and kind != "tensor(string)"


def _reason(error: Exception, model: str) -> str:
    """It may end up in a pull request, so it has no temporary folder, and no C++ signature in its middle."""
    text = " ".join(str(error).replace(model, Path(model).name).split()) or type(error).__name__
    if len(text) <= 2 * _REASON_END_CHARACTERS:
        return text
    return f"{text[:_REASON_END_CHARACTERS]} [...] {text[-_REASON_END_CHARACTERS:]}"


def main() -> None:
    jobs: dict[str, Any] = {job.__name__: job for job in (version, check, slim, unround, run)}
    job, answer_file = sys.argv[1:]
    arguments = json.load(sys.stdin)
    try:
        answer = {"result": jobs[job](**arguments)}
    except Exception as error:
        answer = {"error": _reason(error, arguments.get("model", ""))}
    Path(answer_file).write_text(json.dumps(answer), encoding="utf-8")


if __name__ == "__main__":
    main()
