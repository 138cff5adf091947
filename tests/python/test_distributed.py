"""Two ranks against one process. Run as a script, this file is one of the ranks."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import wrapq

IDS = torch.randint(4, 124, (40, 32), generator=torch.Generator().manual_seed(0))
TEXT, PROBE = list(IDS[:8].split(1)), IDS[8:]
ROWS = list(torch.randn(6, 40, 64, generator=torch.Generator().manual_seed(1)) * torch.logspace(-1, 1, 64))
FEW_ROWS = [rows[:1] for rows in ROWS]
HISTOGRAM = wrapq.Spec("uint8", observer="percentile")
THOROUGH = wrapq.Recipe("w4a16_thorough", written_samples=4)
# Each job's recipe, and the data of each rank. One process is given both shares, or the one that they have in common.
JOBS = {
    "minmax": (wrapq.Recipe("npu", steps=[]), TEXT, TEXT),
    "histogram": (wrapq.Recipe("w8a8", steps=[], inputs=HISTOGRAM), TEXT, TEXT),
    "one batch": (wrapq.Recipe("w8a8", steps=[], inputs=HISTOGRAM), TEXT[:1], TEXT[:1]),
    "own shares": (wrapq.Recipe("w8a8", steps=[], inputs=HISTOGRAM), TEXT[:3], TEXT[3:]),
    "empty share": (wrapq.Recipe("w8a8", steps=[]), [], TEXT),
    "module": (wrapq.Recipe("w8a8", steps=[]), ROWS, ROWS),
    "w8a8": (wrapq.Recipe("w8a8"), TEXT, TEXT),
    "w4a16": (wrapq.Recipe("w4a16"), TEXT, TEXT),
    "one batch with steps": (wrapq.Recipe("w4a8"), TEXT[:1], TEXT[:1]),
    "own shares with steps": (wrapq.Recipe("w4a8"), TEXT[:3], TEXT[3:]),
    "empty share with steps": (wrapq.Recipe("w4a8"), TEXT, []),
    "thorough": (THOROUGH, TEXT, TEXT),
    "thorough, empty share": (THOROUGH, TEXT, []),
    "module with steps": (wrapq.Recipe("w4a8"), ROWS, ROWS),
    "module on few rows": (wrapq.Recipe("w4a16"), FEW_ROWS, FEW_ROWS),
    "module on few rows, empty share": (wrapq.Recipe("w4a16"), [], FEW_ROWS),
}


def float_model(job, checkpoint):
    torch.manual_seed(0)
    if "module" in job:
        return torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 16))
    return wrapq.QuantTextModel.from_pretrained(checkpoint)


@torch.no_grad()
def output_of(job, model):
    return model(ROWS[0].flip(0) * 0.9 if "module" in job else PROBE)


def result_of(job, checkpoint, data, **options):
    model = wrapq.quantize(float_model(job, checkpoint), JOBS[job][0], data, **options)
    scales = {name: (q.scale.tolist(), q.zero_point.tolist()) for name, q in wrapq.quantizers(model).items()}
    return {"scales": scales, "output": output_of(job, model)}


def resumed_result(checkpoint, journal):
    stages = []

    def stop(stage, done, _total):
        if (stage, done) == ("running steps", 3):
            raise InterruptedError

    with pytest.raises(InterruptedError):
        result_of("w4a16", checkpoint, TEXT, resume=journal, progress=stop)
    result = result_of(
        "w4a16", checkpoint, TEXT, resume=journal, progress=lambda stage, *_: stages.append(stage)
    )
    return result | {"resumed": stages.count("resuming")}


def run_rank(rank, checkpoint, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    results = {job: result_of(job, checkpoint, shares[rank]) for job, (_, *shares) in JOBS.items()}
    results["resumed"] = resumed_result(checkpoint, folder / "journal")
    results["gathered"] = wrapq.TorchPeers().gather(
        {"x": torch.ones(rank + 1), f"rank {rank}": torch.tensor(rank)}
    )
    if rank == 0:
        results["alone"] = result_of("minmax", checkpoint, TEXT, peers=wrapq.Peers())
        with pytest.raises(ConnectionError, match="another rank"):
            result_of("minmax", checkpoint, TEXT)
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        children = [
            subprocess.Popen([sys.executable, __file__, str(rank), checkpoint, folder]) for rank in (0, 1)
        ]
    try:
        assert [child.wait(timeout=300) for child in children] == [0, 0]
    finally:
        for child in children:
            child.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in (0, 1)]


@pytest.mark.parametrize("job", JOBS)
def test_ranks_agree_with_each_other_and_with_one_process(job, ranks, checkpoint, sqnr):
    first, second = (results[job] for results in ranks)
    assert first["scales"] == second["scales"]
    assert torch.equal(first["output"], second["output"])
    recipe, *shares = JOBS[job]
    alone = result_of(job, checkpoint, shares[0] if "share" not in job else shares[0] + shares[1])
    if recipe.steps:
        expected = output_of(job, float_model(job, checkpoint))
        assert sqnr(expected, first["output"]) == pytest.approx(sqnr(expected, alone["output"]), abs=1)
    else:
        assert first["scales"] == alone["scales"]


def test_ranks_resume_together(ranks):
    for results in ranks:
        assert results["resumed"]["resumed"] == 3
        assert torch.equal(results["resumed"]["output"], results["w4a16"]["output"])


def test_gathered_tensors_may_differ_in_name_and_shape(ranks):
    for results in ranks:
        parts = [{name: tensor.tolist() for name, tensor in part.items()} for part in results["gathered"]]
        assert parts == [{"x": [1], "rank 0": 0}, {"x": [1, 1], "rank 1": 1}]


def test_a_rank_can_work_alone(ranks):
    assert ranks[0]["alone"]["scales"] == ranks[0]["minmax"]["scales"]


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), Path(sys.argv[2]), Path(sys.argv[3]))
