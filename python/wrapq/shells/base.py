"""What all shells share. Python owns the parameters, and C++ the quantizers."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Generic, TypeVar, cast

import torch
from torch import Tensor, nn

from wrapq import _C

Native = TypeVar("Native", bound=_C.Wrapper)
Method = TypeVar("Method", bound=Callable[..., Any])
Tensors = dict[str, Tensor]


def parameters_of(module: nn.Module) -> Tensors:
    """Every parameter by name, a tied one under each of its names."""
    return dict(module.named_parameters(remove_duplicate=False))


def enters_cpp(method: Method) -> Method:
    """Marks a method that calls the C++ wrapper, which must first see the current parameters."""

    def rebound(self: "Wrapper[Any]", *args: Any, **kwargs: Any) -> Any:
        self.rebind()
        return method(self, *args, **kwargs)

    @functools.wraps(method)
    def entry(*args: Any, **kwargs: Any) -> Any:
        # Not as a decorator, which would import the compiler along with wrapq.
        run = torch.compiler.disable(rebound) if torch.compiler.is_compiling() else rebound
        return run(*args, **kwargs)

    return cast(Method, entry)


class Wrapper(nn.Module, Generic[Native]):
    """A module whose tensors can be quantized. Until it is converted it is the float module.

    It shares the parameters of the module that it was built around, and its children mirror that module's.
    """

    native: Native
    _shell_types: ClassVar[dict[type, type["Wrapper[Any]"]]] = {}

    def __init_subclass__(cls, over: type | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if over is not None:
            Wrapper._shell_types[over] = cls

    def __init__(self, build: Callable[[Tensors], Native], tensors: Tensors) -> None:
        self._mirror(build(tensors), {})
        self._build: Callable[[Tensors], Native] | None = build

    def _mirror(self, native: Native, parameters: dict[Tensor, nn.Parameter]) -> None:
        """Becomes the shell of `native`. `parameters` remembers those made so far, to keep ties."""
        nn.Module.__init__(self)
        self.native = native
        self._build = None
        self._links: _C.ParameterLinks | None = None
        for name, tensor in native.own_parameters():
            if tensor not in parameters:
                is_parameter = isinstance(tensor, nn.Parameter)
                parameters[tensor] = (
                    cast(nn.Parameter, tensor) if is_parameter else nn.Parameter(tensor, False)
                )
            self.register_parameter(name, parameters[tensor])
        for path, inner in native.inner_wrappers():
            shell_type = self._shell_types[type(inner)]
            shell = shell_type.__new__(shell_type)
            shell._mirror(inner, parameters)
            _attach(self, path.split("."), shell)
        self._describe()

    def _describe(self) -> None:
        """Sets the attributes that models read from the float module."""

    def _shells(self) -> Iterator["Wrapper[Any]"]:
        """The shell of every wrapper that `native` runs."""
        return (module for module in self.modules() if isinstance(module, Wrapper))

    def rebind(self) -> None:
        """Hands C++ the current parameters, which `.to()`, `load_state_dict` and others replace."""
        if self._links is None:
            links = _C.ParameterLinks()
            for shell in self._shells():
                links.add(shell.native, shell._parameters)
            self._links = links
        self._links.rebind()

    def __setattr__(self, name: str, value: Any) -> None:
        if self.__dict__.get("_modules", {}).get(name, value) is not value:
            raise _C.Error(
                f"{type(self).__name__} runs '{name}' in C++, so it cannot be replaced. "
                "Change a model's structure before preparing it."
            )
        super().__setattr__(name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Wrapper[Native]":
        kind = type(self).__name__
        if self.native.prepared:
            raise _C.Error(f"a prepared {kind} cannot be copied. Prepare the float model again instead.")
        if self._build is None:
            raise _C.Error(f"this {kind} is part of a larger wrapper. Prepare or copy that one instead.")
        twin = type(self).__new__(type(self))
        Wrapper.__init__(twin, self._build, copy.deepcopy(parameters_of(self), memo))
        for name in vars(self).keys() - vars(twin).keys():
            vars(twin)[name] = copy.deepcopy(vars(self)[name], memo)
        return twin.train(self.training)


def _attach(parent: nn.Module, path: list[str], shell: nn.Module) -> None:
    """Adds `shell` at `path`, with a plain container for each missing step."""
    name, *rest = path
    if not rest:
        parent.add_module(name, shell)
        return
    if name not in parent._modules:
        parent.add_module(name, nn.ModuleList() if rest[0].isdigit() else nn.Module())
    _attach(parent.get_submodule(name), rest, shell)


def outermost_shells(model: nn.Module) -> dict[str, Wrapper[Any]]:
    """The shells in `model` that are not part of another, by name."""
    found: dict[str, Wrapper[Any]] = {}
    inner: set[nn.Module] = set()
    for name, module in model.named_modules():
        if isinstance(module, Wrapper) and module not in inner:
            found[name] = module
            inner.update(module._shells())
    return found
