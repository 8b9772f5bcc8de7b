"""A function of the user's: FILE.py:function, module:function, or a callable from Python."""

import hashlib
import importlib.util
import os
import pickle
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from itertools import dropwhile
from pathlib import Path
from types import ModuleType
from typing import Any

from qbisect.errors import InputError

CALLABLE = "<python>"  # in place of a file's name
OUR_PACKAGES = ("qbisect", "qbisect_workers")


class UserFunction:
    """Call it as the function itself. It reaches workers by value, so they need no copy of the user's file.

    Equality, hash and repr go by the function's content, so an edit to it reuses no measurement.
    """

    def __init__(self, option: str, given: str | Callable[..., Any]) -> None:
        self.option = option  # such as --metric
        self.file: Path | None = None  # None for a callable
        self.kept: dict[object, Any] = {}  # for a caller: results that last as long as the job
        if callable(given):
            self.name = getattr(given, "__name__", type(given).__name__)
            self.unguarded = given
        else:
            module, _, self.name = given.rpartition(":")
            if not (module and self.name.isidentifier()):
                raise InputError(f"{option} {given}: give a Python file and a function in it, as FILE.py:function.")
            self.file = _source_file(option, module).resolve()
            self._content = self.file.read_bytes()

    def __call__(self, *arguments: Any) -> Any:
        with self.guarded():
            return self.unguarded(*arguments)

    @contextmanager
    def guarded(self, where: str = "") -> Iterator[None]:
        """An exception in the function is shown with the user's own traceback."""
        try:
            yield
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            raise InputError(f"{self.option} {self.name} failed{where}:\n{_users_traceback(error)}") from error

    def check(self) -> None:
        """Runs the file, so that a mistake in it is reported before any long work."""
        _ = self.unguarded

    def __str__(self) -> str:
        return f"{self.file or CALLABLE}:{self.name}"

    def __repr__(self) -> str:
        return f"UserFunction({self.name}, {hashlib.sha256(self._content).hexdigest()})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, UserFunction) and (self.name, self._content) == (other.name, other._content)

    def __hash__(self) -> int:
        return hash((self.name, self._content))

    def __getstate__(self) -> dict[str, Any]:
        return {"option": self.option, "name": self.name, "file": self.file, "_content": self._content}

    @cached_property
    def _content(self) -> bytes:
        """Only when it is asked for: a function that stays in this process may hold what cannot be sent."""
        try:
            return _by_value(self.unguarded)
        except Exception as error:
            raise InputError(
                f"{self.option} {self.name} cannot be sent to the workers ({error}). "
                "Open files and sessions inside the function, or give it as FILE.py:function."
            ) from None

    @cached_property
    def unguarded(self) -> Callable[..., Any]:
        try:
            if not self.file:
                return _received(self._content)
            function = getattr(_module(self.file, self._content), self.name, None)
        except (Exception, SystemExit) as error:
            raise InputError(f"{self.option} {self} cannot be loaded:\n{_users_traceback(error)}") from error
        if not callable(function):
            raise InputError(f"{self.option}: {self.file} has no function {self.name}. Check its name.")
        return function


def _source_file(option: str, module: str) -> Path:
    """The module is a .py file's path, in the current folder, or installed."""
    local = Path(module if module.lower().endswith(".py") else module.replace(".", "/") + ".py").expanduser()
    if local.is_file():
        return local
    try:
        spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):
        spec = None
    if spec is None or not str(spec.origin).endswith(".py"):
        raise InputError(f"{option}: there is no Python file {local}. Run from its folder, or give its path.")
    return Path(str(spec.origin))


@cache
def _module(file: Path, source: bytes) -> ModuleType:
    """Like a script, it can import the files beside it."""
    name = f"qbisect_user_{hashlib.sha256(source).hexdigest()[:8]}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(file)
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    exec(compile(source, file, "exec"), vars(module))
    return module


def _by_value(function: Callable[..., Any]) -> bytes:
    """With the code that it uses from the user's own modules. Workers import installed ones themselves."""
    import cloudpickle

    installed = [Path(path) for path in (sys.prefix, sysconfig.get_path("stdlib"))]
    own = [
        module
        for name, module in list(sys.modules.items())
        if isinstance(module, ModuleType)
        and name == module.__name__
        and name.partition(".")[0] not in (*OUR_PACKAGES, *cloudpickle.list_registry_pickle_by_value())
        and (file := Path(vars(module).get("__file__") or "")).suffix == ".py"
        and not {"site-packages", "dist-packages"} & set(file.parts)
        and not any(map(file.is_relative_to, installed))
    ]
    for module in own:
        cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(function)
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)


@cache
def _received(content: bytes) -> Callable[..., Any]:
    """On a worker: what this run's driver made with `_by_value`. It never comes from a file."""
    return pickle.loads(content)


def _users_traceback(error: BaseException) -> str:
    ours = str(Path(__file__).parents[1]) + os.sep
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = dropwhile(lambda frame: frame.filename.startswith(ours), report.stack[1:])
    return "".join(report.format()).strip()
