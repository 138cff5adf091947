"""What all shells share. Python owns the parameters, and C++ the quantizers."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Generic, TypeVar, cast

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor

from wrapq import _C
from wrapq.shells.binding import Binding, Build, Owner, Tensors, joined

Native = TypeVar("Native", bound=_C.Wrapper)
Method = TypeVar("Method", bound=Callable[..., Any])

# A module that keeps its own forward holds its shell under this name, and not as a child.
HIDDEN_SHELL = "_wrapq_shell"


def parameters_of(module: nn.Module) -> Tensors:
    """Every parameter by name, a tied one under each of its names."""
    return dict(module.named_parameters(remove_duplicate=False))


def uncompiled(function: Method) -> Method:
    """Makes `torch.compile` call the function as it is.

    These are the marks that `torch.compiler.disable` goes by. That would import the compiler along with wrapq.
    """

    @functools.wraps(function)
    def entry(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(cast(Any, entry).__code__, frames._FrameExecStrategy(skip, skip))
    vars(entry)["_torchdynamo_disable"] = True
    return cast(Method, entry)


def enters_cpp(method: Method) -> Method:
    """Marks a method that calls the C++ wrapper, which must first see the current parameters."""

    @functools.wraps(method)
    def rebound(self: "Wrapper[Any]", *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(value, FakeTensor) for value in (*args, *kwargs.values())):
            raise _C.Error(
                f"a {type(self).__name__} runs in C++, where torch.export cannot see. Use export_onnx."
            )
        self.rebind()
        return method(self, *args, **kwargs)

    return cast(Method, uncompiled(rebound))


class Wrapper(nn.Module, Generic[Native]):
    """A module whose tensors can be quantized. Until it is converted it is the float module.

    It shares the parameters of the module that it was built around, and its children mirror that module's.
    """

    native: Native
    # Set on a part of a larger wrapper that can also be built alone.
    _build_alone: Build | None = None
    _shell_types: ClassVar[dict[type, type["Wrapper[Any]"]]] = {}

    def __init_subclass__(cls, over: type | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if over is not None:
            Wrapper._shell_types[over] = cls

    def __init__(self, build: Callable[[Tensors], Native], tensors: Tensors) -> None:
        """`build` must survive pickling."""
        self._mirror(Binding(build, build(tensors)), "", {})

    def _attach_to(self, binding: Binding, path: str, owner: Owner | None = None) -> None:
        nn.Module.__init__(self)
        self._binding, self._path = binding, path
        self.native = cast(Native, binding.parts[path])
        binding.owners[path] = self._parameters if owner is None else owner

    def _mirror(self, binding: Binding, path: str, parameters: dict[Tensor, nn.Parameter]) -> None:
        """Becomes the shell of the wrapper at `path`. `parameters` remembers those made so far, to keep ties."""
        self._attach_to(binding, path)
        for name, tensor in self.native.own_parameters():
            if tensor not in parameters:
                is_parameter = isinstance(tensor, nn.Parameter)
                parameters[tensor] = (
                    cast(nn.Parameter, tensor) if is_parameter else nn.Parameter(tensor, False)
                )
            self.register_parameter(name, parameters[tensor])
        for name, inner in self.native.inner_wrappers():
            shell_type = self._shell_types[type(inner)]
            shell = shell_type.__new__(shell_type)
            shell._mirror(binding, joined(path, name), parameters)
            _attach(self, name.split("."), shell)
        self._describe()

    def _describe(self) -> None:
        """Sets the attributes that models read from the float module."""

    def _shells(self) -> Iterator["Wrapper[Any]"]:
        """The shell of every wrapper that `native` runs."""
        return (module for module in self.modules() if isinstance(module, Wrapper))

    def rebind(self) -> None:
        """Hands C++ the current parameters, which `.to()`, `load_state_dict` and others replace."""
        self._binding.rebind(self._path)

    def __setattr__(self, name: str, value: Any) -> None:
        if self.__dict__.get("_modules", {}).get(name, value) is not value:
            raise _C.Error(
                f"{type(self).__name__} runs '{name}' in C++, so it cannot be replaced. "
                "Change a model's structure before preparing it."
            )
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        del state["native"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, native=state["_binding"].parts[state["_path"]])

    def __deepcopy__(self, memo: dict[int, Any]) -> "Wrapper[Native]":
        twin = memo[id(self)] = type(self).__new__(type(self))
        if self._build_alone and not self.native.prepared and id(self._binding) not in memo:
            Wrapper.__init__(twin, self._build_alone, copy.deepcopy(parameters_of(self), memo))
            for name in vars(self).keys() - vars(twin).keys() - {"_build_alone"}:
                vars(twin)[name] = copy.deepcopy(vars(self)[name], memo)
            return twin.train(self.training)
        copy.deepcopy(self._binding, memo)  # First, so that no part is copied alone.
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin


def _attach(parent: nn.Module, path: list[str], shell: nn.Module) -> None:
    """Adds `shell` at `path`, with a plain container for each missing step."""
    name, *rest = path
    if not rest:
        parent.add_module(name, shell)
        return
    if name not in parent._modules:
        parent.add_module(name, nn.ModuleList() if rest[0].isdigit() else nn.Module())
    _attach(parent.get_submodule(name), rest, shell)


def shell_of(module: nn.Module) -> Wrapper[Any] | None:
    """The module itself if it is a shell, or the one that its forward is redirected to."""
    return module if isinstance(module, Wrapper) else vars(module).get(HIDDEN_SHELL)


def outermost_shells(model: nn.Module) -> dict[str, Wrapper[Any]]:
    """The shells in `model` that are not part of another, by name."""
    found: dict[str, Wrapper[Any]] = {}
    inner: set[nn.Module] = set()
    for name, module in model.named_modules():
        shell = shell_of(module)
        if shell is not None and shell not in inner:
            found[name] = shell
            inner.update(shell._shells())
    return found
