"""study, sensitivity and search, on models whose weak places are planted."""

import json
import re
import subprocess
from collections import OrderedDict
from html.parser import HTMLParser
from shutil import which

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import wrapq
from wrapq.cli import main

HOSTILE = "<script>document.title='run'</script>|[a](b)"


def tower(outlier=1.0):
    """Four blocks. In the third, one channel between its layers is `outlier` times the rest."""
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64), nn.LayerNorm(64)) for _ in range(4)]
    with torch.no_grad():
        blocks[2][0].weight[5] *= outlier
        blocks[2][1].weight[:, 5] /= outlier
    return nn.Sequential(OrderedDict((f"block{index}", block) for index, block in enumerate(blocks))).eval()


def rows(count, seed):
    return list(torch.randn(count, 32, 64, generator=torch.Generator().manual_seed(seed)))


CALIBRATION, DATA = rows(16, 1), rows(8, 2)
PLAIN = wrapq.Recipe(steps=[])


@pytest.fixture(scope="module")
def spoilt():
    return wrapq.study(tower(300), PLAIN, CALIBRATION, DATA, timed=False)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("tower") / "tower.onnx"
    torch.onnx.export(tower(300), (DATA[0],), path, input_names=["x"], external_data=False, verbose=False)
    return path


def test_an_outlier_is_traced_to_its_part_and_its_tensor(spoilt):
    assert [part.name for part in spoilt.parts] == ["block0", "block1", "block2", "block3"]
    assert [part.is_neutral for part in spoilt.parts] == [True, True, False, True]
    worst = min(spoilt.tensors, key=lambda tensor: tensor.sqnr_db)
    assert (worst.part, worst.name) == ("block2", "block2.1.input_quantizer")
    assert worst.high > 100
    assert sum(worst.histogram) == 32 * 64


def test_the_verdict_names_the_parts_and_gives_their_recipe(spoilt):
    assert spoilt.verdict == "ship parts"
    assert spoilt.recipe.skip == ["block2"]
    assert "block0, block1, block3" in spoilt.reason
    assert spoilt.not_measured == ["Speed: no runtime was given."]
    assert spoilt.float16.sqnr_db > spoilt.neutral.sqnr_db + 15 > spoilt.everything.sqnr_db + 30


def test_a_parts_figures_are_those_of_quantizing_it_alone(spoilt):
    model = tower(300)
    alone = wrapq.quantize(model, wrapq.Recipe(steps=[], skip=["block[013]"]), CALIBRATION)
    with torch.no_grad():
        cosines = np.array([torch.cosine_similarity(model(x), alone(x), 1).mean() for x in DATA])
    score = spoilt.parts[2].scores[0]
    assert (score.metric, score.value) == ("cosine", pytest.approx(cosines.mean(), rel=1e-4))
    assert score.margin == pytest.approx(2.365 * cosines.std(ddof=1) / 8**0.5, rel=0.01)
    assert spoilt.parts[2].bytes == 6 * 64 * 64 * 4 + 2 * (64 * 64 + 64 * 4)


def test_one_can_go_down_to_single_quantizers():
    found = wrapq.study(
        tower(300), PLAIN, CALIBRATION, DATA, {"x": "block2"}, single_quantizers=True, timed=False
    )
    assert len(found.parts) == 4
    assert min(found.parts, key=lambda part: part.sqnr_db).name.startswith("block2.1.")


@pytest.mark.parametrize(
    ("changes", "verdict"),
    [
        ({}, "ship"),
        ({"max_loss": 1e-9}, "do not ship"),
        ({"max_size": 0.1}, "do not ship"),
        ({"data": DATA[:1]}, "undecided"),
    ],
)
def test_the_verdict_follows_the_thresholds(changes, verdict):
    assert (
        wrapq.study(tower(), PLAIN, CALIBRATION, **{"data": DATA, "timed": False} | changes).verdict
        == verdict
    )


def test_nan_on_a_blank_input_forbids_shipping():
    class Normalizing(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(64, 64, bias=False)

        def forward(self, x):
            return (y := self.layer(x)) / y.norm(dim=-1, keepdim=True)

    data = [x.abs() + 1e-3 for x in DATA]
    found = wrapq.study(Normalizing(), PLAIN, data, data, timed=False)
    assert (found.verdict, found.reason) == ("do not ship", "It gives NaN or infinity on all black.")


def test_a_users_metric_decides():
    def signs(expected, actual, _sample):
        return float((expected[0].sign() == actual[0].sign()).double().mean())

    found = wrapq.study(
        tower(300), PLAIN, CALIBRATION, DATA, metric=[signs, "top1"], max_loss=0.03, timed=False
    )
    assert [score.metric for score in found.everything.scores] == ["signs", "top1"]
    assert found.float32.metric == 1 > 0.95 > found.parts[2].metric


def test_boxes_are_matched_by_class_and_overlap():
    class Detector(nn.Module):
        """Its layer rounds the third box's class away, and brings a fourth box in."""

        def __init__(self):
            super().__init__()
            self.classes = nn.Linear(2, 2, bias=False)
            self.classes.weight.data = torch.eye(2)

        def forward(self, x):
            offsets = torch.tensor([0, 0, -0.2, 0.2, 0.2, 0, 0, 0, 0, 0, 0, 0])[None, :, None] * torch.tensor(
                [1, 0]
            )
            boxes = (
                torch.linspace(0.05, 0.95, 12)[None, :, None].expand(1, 12, 4) * torch.tensor([1, 1, 0, 0])
                + 0.02
            )
            return 20 * (self.classes(x) + offsets), boxes

    x = torch.tensor([[[255, 0], [9, 0], [0.4, 0], [-0.4, 0], [-0.4, 0], *[[0, 9]] * 7]])
    found = wrapq.study(Detector(), PLAIN, [x], [x, x], timed=False)
    assert [(score.metric, score.value) for score in found.everything.scores[:2]] == [
        ("recall", pytest.approx(2 / 3)),
        ("precision", pytest.approx(2 / 4)),
    ]


def test_a_text_models_perplexity_is_that_of_transformers(checkpoint):
    import transformers

    ids = list(torch.randint(3, 120, (4, 1, 24), generator=torch.Generator().manual_seed(0)))
    found = wrapq.study(checkpoint, wrapq.Recipe("w4a16", steps=[]), None, ids)
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    loss = torch.stack([model(sample, labels=sample).loss for sample in ids]).mean()
    scores = {score.metric: score.value for score in found.float32.scores}
    assert scores == {"kl": 0, "perplexity": pytest.approx(loss.exp().item(), rel=1e-4), "top1": 1}
    assert found.everything.metric > 0
    assert found.everything.milliseconds > 0


def test_a_file_is_timed_and_profiled(file):
    found = wrapq.study(file, PLAIN, CALIBRATION, DATA, least_speedup=0)
    assert (found.verdict, found.not_measured) == ("ship parts", [])
    assert min(trial.milliseconds for trial in (found.float32, found.neutral, found.everything)) > 0
    assert sum(part.time_share for part in found.parts) == pytest.approx(1)
    assert {"Gemm", "LayerNormalization"} == dict(found.time_by_op).keys()
    assert found.most_speedup > 1
    assert wrapq.study(file, PLAIN, CALIBRATION, DATA, least_speedup=1000).verdict == "do not ship"


def test_a_format_without_a_kernel_gets_no_speed(file):
    found = wrapq.study(file, wrapq.Recipe("fp8", steps=[]), CALIBRATION, DATA)
    assert found.not_measured == [
        "Speed: the runtime at hand has no kernel for fp8_e4m3 weights on fp8_e4m3 inputs."
    ]
    assert np.isnan(found.everything.milliseconds)


def test_a_pattern_that_matches_nothing_is_refused():
    with pytest.raises(wrapq.Error, match="'blocks2' of the part 'x' matches no quantizer"):
        wrapq.study(tower(), PLAIN, CALIBRATION, DATA, {"x": "blocks2"})


def test_sensitivity_confirms_only_the_worst():
    q = wrapq.quantize(tower(300), PLAIN, CALIBRATION)
    quick, full = (wrapq.sensitivity(q, CALIBRATION, single_quantizers=True, worst=worst) for worst in (2, 0))
    assert [trial.name for trial in quick[:2]] == [trial.name for trial in full[:2]]
    assert [trial.samples for trial in quick] == [16, 16, 4, 4] + [1] * 12


def test_search_meets_a_loss_at_the_least_cost():
    found = wrapq.search(tower(300), PLAIN, CALIBRATION, DATA, max_loss=0.002)
    assert (found.meets_goal, found.raised, found.checked.samples) == (True, [("block2.1", "float")], 4)
    assert (
        1 - wrapq.compare(tower(300), wrapq.quantize(tower(300), found.recipe, CALIBRATION), DATA).cosine
        < 0.002
    )


def test_search_spends_a_size_where_it_helps_most():
    model = tower()
    with torch.no_grad():
        model.block1[0].weight[:, 0] = 2
    data = [x * (torch.arange(64) > 0) for x in DATA]
    model.block0 = nn.Identity()
    recipe = wrapq.Recipe("w4a16", steps=[])
    smallest = 6 * (64 * 32 + 64 * 2)
    found = wrapq.search(model, recipe, None, data, max_size=smallest + 2300)
    assert found.raised == [("block1.0", "int8")]
    assert found.checked.bytes <= smallest + 2300
    with pytest.raises(wrapq.Error, match=f"alone take {smallest} bytes"):
        wrapq.search(model, recipe, None, data, max_size=smallest - 1)


def test_search_spends_a_little_on_smaller_groups():
    recipe = wrapq.Recipe("w4a16", steps=[])
    smallest = 8 * (64 * 32 + 64 * 2)
    found = wrapq.search(tower(), recipe, None, DATA, max_size=smallest + 3 * 64 * 2)
    assert {level for _, level in found.raised} <= {"half groups", "quarter groups"}
    assert found.checked.bytes == smallest + 3 * 64 * 2
    assert {spec.group_size for spec in dict(found.recipe.overrides).values()} <= {16, 32}


@pytest.fixture
def folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, batches in (("calibration", CALIBRATION), ("data", DATA)):
        (tmp_path / name).mkdir()
        for index, x in enumerate(batches):
            np.savez(f"{name}/{index:02}.npz", x=x.numpy())
    return ["--steps", "none", "--calibration", "calibration", "--data", "data"]


def test_the_command_searches(file, folders, capsys):
    assert main(["quantize", str(file), "-o", "mix.onnx", "--max-loss", "0.2%", *folders]) == 0
    assert "block2.1 in float" in capsys.readouterr().out
    assert len(wrapq.inspect("mix.onnx").float_layers) == 1


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        assert not {"src", "href"} & dict(attributes).keys()

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def reports(file, folders, tmp_path):
    model = onnx.load(file)
    for node in model.graph.node:
        node.ClearField("metadata_props")
    model.graph.node[0].name = HOSTILE
    onnx.save(model, "named.onnx")
    assert (
        main(
            ["study", "named.onnx", *folders, *(f"--report=study.{kind}" for kind in ("html", "md", "json"))]
        )
        == 0
    )
    return tmp_path


def test_names_stay_text_in_every_report(reports):
    name = json.loads((reports / "study.json").read_text())["parts"][0]["name"]
    assert "<script>" in name
    page = Page((reports / "study.html").read_text())
    assert name in page.text
    assert "script" not in page.tags
    assert not re.search(r"(?<!\\)[<\[]", (reports / "study.md").read_text())


@pytest.mark.skipif(which("chromium") is None, reason="it needs a browser")
def test_a_browser_builds_the_page(reports):
    command = [
        "chromium",
        "--headless",
        "--no-sandbox",
        "--disable-background-networking",
        f"--user-data-dir={reports}/profile",
    ]
    shown = subprocess.run(
        [*command, "--dump-dom", (reports / "study.html").as_uri()],
        capture_output=True,
        text=True,
        check=True,
    )
    page, found = Page(shown.stdout), json.loads((reports / "study.json").read_text())
    assert "<title>w8a8: " in shown.stdout
    assert "script" not in page.tags
    assert page.tags.count("svg") == len(found["parts"]) + len(found["tensors"]) + 3
