"""The C++ values and functions as Python sees them, and observers written in Python."""

import ast
import copy
import gc
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

import wrapq


def test_enums_are_strings():
    spec = wrapq.Spec("int8", granularity="channel", observer="mse")
    assert (spec.format, spec.granularity, spec.observer, spec.symmetric) == ("int8", "channel", "mse", None)
    assert wrapq.Recipe(placement="attention").placement == "attention"
    assert (wrapq.Format("uint4").highest, wrapq.Format("nf4").kind) == (15, "nf4")


def test_a_recipe_changes_only_what_it_is_given():
    recipe = wrapq.Recipe(
        "w8a8", inputs=None, kv_cache="int8", overrides={"b": "int16", "a": wrapq.Spec("int4")}
    )
    assert (recipe.weights, recipe.inputs, recipe.kv_cache) == (
        wrapq.Recipe().weights,
        None,
        wrapq.Spec("int8"),
    )
    assert [(pattern, spec.format) for pattern, spec in recipe.overrides.items()] == [
        ("b", "int16"),
        ("a", "int4"),
    ]
    assert wrapq.Recipe.from_json(recipe.to_json()) == copy.deepcopy(recipe) != wrapq.Recipe()


def test_scales_may_be_numbers_or_tensors():
    x = torch.tensor([[-100.0, -0.75, 0.25], [0.75, 1.25, 100.0]])
    expected = ((x / 0.5).round() + 3).clamp(-128, 127)
    for scale, zero_point in ((0.5, 3), (torch.tensor(0.5), torch.tensor(3))):
        codes = wrapq.quantize_tensor(x, "int8", scale, zero_point)
        assert torch.equal(codes, expected.to(torch.int8))
        assert torch.equal(wrapq.dequantize_tensor(codes, "int8", scale, zero_point), (expected - 3) * 0.5)
        assert torch.equal(wrapq.fake_quantize(x, "int8", scale, zero_point), (expected - 3) * 0.5)
    by_row = wrapq.fake_quantize(x, "int4", torch.tensor([1.0, 2.0]), axis=0)
    assert by_row.tolist() == [[-8, -1, 0], [0, 2, 14]]
    assert torch.equal(wrapq.fake_quantize(x, "int8", 1), x.round())


def test_a_quantizer_alone():
    quantizer, x = wrapq.Quantizer("x", wrapq.Spec("uint8")), torch.tensor([-5.0, 0.3, 250.0])
    assert torch.equal(quantizer(x), x)
    quantizer.freeze()
    assert (quantizer.scale, quantizer.zero_point) == (1, 5)
    assert quantizer(x).tolist() == [-5, 0, 250]


class HalfOfThePeak(wrapq.Observer):
    peak = 0.0

    def observe(self, x):
        self.peak = max(self.peak, x.abs().max().item())

    def range(self, spec):
        return -self.peak / 2, self.peak / 2


class WithOwnConstructor(HalfOfThePeak):
    def __init__(self):
        super().__init__()

    def range(self, spec):
        return tuple(map(torch.tensor, super().range(spec)))


class HalvedMinMax(wrapq.MinMaxObserver):
    def range(self, spec):
        low, high = super().range(spec)
        return wrapq.Range(low / 2, high / 2)


class ByOption(HalfOfThePeak):
    def __init__(self, spec):
        super().__init__()
        self.peak = spec.observer_options["peak"]


def input_quantizer(spec):
    q = wrapq.prepare(nn.Linear(2, 2), wrapq.Recipe(inputs=spec, steps=[]))
    gc.collect()
    wrapq.calibrate(q, [torch.tensor([[254.0, -254.0]]), torch.ones(1, 2)])
    return wrapq.quantizers(wrapq.convert(q))["input_quantizer"]


@pytest.mark.parametrize("observer", [HalfOfThePeak, WithOwnConstructor, HalvedMinMax])
def test_python_observers_set_the_range(observer):
    wrapq.register_observer("mine", observer)
    whole = input_quantizer(wrapq.Spec("int8")).scale
    for named in (observer, "mine"):
        quantizer = input_quantizer(wrapq.Spec("int8", observer=named))
        assert isinstance(quantizer.observer, observer)
        assert quantizer.scale == whole / 2


def test_an_observer_may_read_its_spec():
    spec = wrapq.Spec("int8", observer=ByOption, observer_options={"peak": 508})
    assert input_quantizer(spec).scale == input_quantizer(wrapq.Spec("int8")).scale


def test_an_observer_dies_with_its_quantizer():
    quantizer = wrapq.Quantizer("x", wrapq.Spec(observer=HalfOfThePeak))
    observer = weakref.ref(quantizer.observer)
    gc.collect()
    assert observer() is not None
    del quantizer
    assert observer() is None


def test_an_observers_mistakes_reach_the_caller():
    class Raises(HalfOfThePeak):
        def observe(self, x):
            raise ZeroDivisionError

    class NoPair(HalfOfThePeak):
        def range(self, spec):
            return 1.0

    with pytest.raises(ZeroDivisionError):
        input_quantizer(wrapq.Spec(observer=Raises))
    with pytest.raises(wrapq.Error, match=r"\(low, high\) pair"):
        input_quantizer(wrapq.Spec(observer=NoPair))
    with pytest.raises(wrapq.Error, match="must define observe"):
        input_quantizer(wrapq.Spec(observer=wrapq.Observer))


def test_the_interpreter_exits_cleanly_with_observers_alive():
    script = (
        "import torch, wrapq\n"
        "class Mine(wrapq.Observer):\n"
        "    def observe(self, x): self.x = x\n"
        "    def range(self, spec): return -1, 1\n"
        "recipe = wrapq.Recipe(inputs=wrapq.Spec(observer=Mine))\n"
        "q = wrapq.quantize(torch.nn.Linear(2, 2), recipe, torch.ones(1, 2))\n"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_stub_has_every_name_of_the_extension():
    def public(names):
        return {name for name in names if not name.startswith("_")}

    def declared(body):
        return public(
            getattr(node, "name", None) or getattr(getattr(node, "target", None), "id", "_") for node in body
        )

    stub = ast.parse(Path(wrapq.__file__).with_name("_C.pyi").read_text()).body
    assert declared(stub) == public(vars(wrapq._C)), "run `make stub`"
    for node in stub:
        if isinstance(node, ast.ClassDef):
            assert declared(node.body) == public(vars(getattr(wrapq._C, node.name))), "run `make stub`"
