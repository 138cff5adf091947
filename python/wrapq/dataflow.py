"""Records which operation reads which tensor in one call of a model."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from wrapq.batches import Call, evaluating, mapped, tensors_in
from wrapq.shells.layers import LayerShell, takeover
from wrapq.shells.norms import has_statistics, is_frozen_norm, terms_of

# These give no tensor, and still read values.
_READING = {"__setitem__", "__bool__", "__float__", "__int__", "item", "tolist", "numpy", "equal", "allclose"}


@dataclass(eq=False)
class Value:
    """A tensor between two writes. It holds none of its memory."""

    shape: tuple[int, ...]
    version: int
    maker: "Use | None" = None
    readers: list["Use"] = field(default_factory=list)
    is_parameter: bool = False


@dataclass(eq=False)
class Use:
    """One call of a torch function, by its name, or of a layer or a batch norm."""

    op: str
    inputs: list[Value]
    output: Value | None = None
    # The layer or the norm, if it is one.
    module: nn.Module | None = None
    numbers: list[float] = field(default_factory=list)


class Dataflow(TorchFunctionMode):
    """Runs `call` in evaluation mode, on copies of its arguments, and keeps what happened."""

    def __init__(self, model: nn.Module, call: Call) -> None:
        super().__init__()
        self.uses: list[Use] = []
        self._values = WeakTensorKeyDictionary()
        self._is_inside = False
        self._norms = {id(part.running_mean): part for part in model.modules() if has_statistics(part)}
        with ExitStack() as stack:
            # Inference tensors do not count their writes.
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(evaluating(model))
            stack.enter_context(torch.random.fork_rng(devices=[]))
            stack.callback(takeover.reset, takeover.set(self._call_layer))
            for norm in filter(is_frozen_norm, self._norms.values()):
                if "forward" not in vars(norm):
                    vars(norm)["forward"] = partial(self._call_frozen_norm, norm)
                    stack.callback(vars(norm).pop, "forward")
            copied = Call(*mapped((call.args, call.kwargs), partial(_copied, {})))
            with self:
                outputs = copied.run(model)
        self._record("return", list(tensors_in(outputs).values()), None)

    def readers_of(self, tensor: Tensor) -> list[Use]:
        return self._values[tensor].readers if tensor in self._values else []

    def release(self) -> None:
        """Uses and values form cycles, which would keep a dropped model's weights until a collection."""
        for use in self.uses:
            use.module = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_inside:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        given = [*args, *kwargs.values()]
        read = list(tensors_in(given).values())
        # Of these tensors only the type or the shape is taken.
        if name.endswith("_like") or name.startswith("new_"):
            read = []
        elif name in ("to", "type_as", "view_as", "expand_as", "reshape_as"):
            read = read[:1]
        inputs = [self._value_of(tensor) for tensor in read]
        result = func(*args, **kwargs)
        is_unchanged = bool(read) and result is read[0] and _version_of(result) == inputs[0].version
        if not is_unchanged and (name in _READING or tensors_in(result)):
            use = self._add(name.strip("_"), inputs, result)
            use.numbers = [number for number in given if type(number) in (int, float)]
            if func is F.batch_norm and not kwargs.get("training") and id(args[1]) in self._norms:
                norm = self._norms[id(args[1])]
                *tensors, epsilon = terms_of(norm)
                is_own = all(
                    a is b
                    for a, b in zip(tensors, (*args[1:3], kwargs["weight"], kwargs["bias"]), strict=True)
                )
                use.module = norm if is_own and epsilon == kwargs["eps"] else None
        return result

    def _value_of(self, tensor: Tensor) -> Value:
        known: Value | None = self._values.get(tensor)
        if known is None or known.version != _version_of(tensor):
            shape = () if tensor.is_nested else tuple(tensor.shape)
            known = Value(shape, _version_of(tensor), is_parameter=isinstance(tensor, nn.Parameter))
            self._values[tensor] = known
        return known

    def _add(self, op: str, inputs: list[Value], result: object) -> Use:
        use = Use(op, inputs)
        for value in inputs:
            value.readers.append(use)
        if isinstance(result, Tensor):
            self._values.pop(result, None)
            use.output = self._value_of(result)
            use.output.maker = use
        self.uses.append(use)
        return use

    def _record(self, op: str, read: list[Tensor], result: object, module: nn.Module | None = None) -> None:
        self._add(op, [self._value_of(tensor) for tensor in read], result).module = module

    @contextmanager
    def _inside(self) -> Iterator[None]:
        self._is_inside = True
        try:
            yield
        finally:
            self._is_inside = False

    def _call_layer(self, shell: LayerShell[Any], x: Tensor) -> Tensor:
        with self._inside():
            y = shell.compute(x)
            if y is x:  # It will not be, once it rounds.
                y = x.clone()
            self._record("wrapper" if shell.native.layer is None else "layer", [x], y, shell)
        return y

    def _call_frozen_norm(self, norm: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with self._inside():
            read = list(tensors_in([args, kwargs]).values())
            expected = _normalized(norm, read[0]) if len(args) == 1 and not kwargs else None
            y = type(norm).forward(norm, *args, **kwargs)
            is_norm = expected is not None and isinstance(y, Tensor) and _is_close(y, expected)
            self._record("batch_norm" if is_norm else "unknown", read, y, norm if is_norm else None)
        return y


def _version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _copied(memo: dict[int, Any], item: Any, _path: str) -> Any:
    """The call must leave no trace in its arguments, such as a cache."""
    if isinstance(item, Tensor):
        return memo.setdefault(id(item), item.detach().clone())
    return item if isinstance(item, nn.Module) else copy.deepcopy(item, memo)


def _normalized(norm: nn.Module, x: Tensor) -> Tensor | None:
    *terms, epsilon = terms_of(norm)
    if x.dim() < 2 or any(term is not None and term.shape != x.shape[1:2] for term in terms):
        return None
    mean, variance, gain, shift = (None if term is None else term.float() for term in terms)
    return F.batch_norm(x.float(), mean, variance, gain, shift, eps=epsilon)


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    tolerance = 100 * torch.finfo(actual.dtype).eps if actual.dtype == torch.float32 else 0.02
    return actual.shape == expected.shape and bool((actual - expected).norm() <= tolerance * expected.norm())
