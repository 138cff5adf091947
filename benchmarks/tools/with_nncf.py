import os

import onnx
from tools.worker import Results, feeds_in, measured, serve


def file_to_file(method: str, source: str, output: str, data: str, is_transformer: bool) -> Results:
    del method  # It always takes its own steps.
    os.environ["NNCF_CI"] = "1"  # No telemetry.
    import nncf

    feeds = feeds_in(data)
    kind = nncf.ModelType.TRANSFORMER if is_transformer else None
    with measured() as result:
        onnx.save(
            nncf.quantize(onnx.load(source), nncf.Dataset(feeds), subset_size=len(feeds), model_type=kind),
            output,
        )
    return {"file": result}


serve(file_to_file)
