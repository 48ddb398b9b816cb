"""Imports a user's Python files apart from the server's own, so that theirs may have any name."""

import ast
import builtins
import importlib
import sys
import uuid
from collections.abc import Mapping, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

OWN_PACKAGES = ("app", "engine")


def import_user_file(path: Path) -> ModuleType:
    """It may import its neighbours, and what lies in the working directory, as when it was trained."""
    finder = UserFinder([path.absolute().parent, Path.cwd()])
    sys.meta_path.insert(0, finder)
    return importlib.import_module(f"{finder.package}.{path.stem}")


def user_modules(model: type) -> list[ModuleType]:
    """All of the user's own that were imported along with this class."""
    package = model.__module__.partition(".")[0]
    return [module for name, module in list(sys.modules.items()) if name.startswith(f"{package}.")]


def names_in_source(model: type) -> set[str]:
    """Every name by which the user's code could read a setting: as an attribute, a key or an argument."""
    names: set[str] = set()
    for module in user_modules(model):
        if not str(getattr(module, "__file__", None)).endswith(".py"):
            continue
        for node in ast.walk(ast.parse(Path(str(module.__file__)).read_bytes())):
            match node:
                case ast.Attribute(attr=name) | ast.arg(arg=name) | ast.Constant(value=str(name)):
                    names.add(name)
                case ast.AnnAssign(target=ast.Name(id=name)):
                    names.add(name)
    return names


class UserFinder(MetaPathFinder):
    """Puts the user's modules in a package of their own, and points their `import` statements at it."""

    def __init__(self, roots: list[Path]) -> None:
        self.package, self._roots = f"user_code_{uuid.uuid4().hex[:8]}", roots
        self.builtins = vars(builtins) | {"__import__": self._import}
        spec = ModuleSpec(self.package, None, is_package=True)
        spec.submodule_search_locations = list(map(str, roots))
        sys.modules[self.package] = module_from_spec(spec)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith(f"{self.package}.") else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = UserLoader(spec.loader, self.builtins)
        return spec

    def _import(
        self,
        name: str,
        globals: Mapping[str, object] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] = (),
        level: int = 0,
    ) -> ModuleType:
        top = name.partition(".")[0]
        if level or not self._is_theirs(top):
            return __import__(name, globals, locals, fromlist, level)
        module = __import__(f"{self.package}.{name}", fromlist=fromlist)
        return module if fromlist else sys.modules[f"{self.package}.{top}"]

    def _is_theirs(self, name: str) -> bool:
        if not (spec := PathFinder.find_spec(name, list(map(str, self._roots)))):
            return False
        # As in any import, a folder with no __init__.py yields to an installed package.
        return (
            bool(spec.loader)
            or name in OWN_PACKAGES
            or not (name in sys.modules or PathFinder.find_spec(name))
        )


class UserLoader(SourceFileLoader):
    def __init__(self, plain: SourceFileLoader, own_builtins: dict[str, Any]) -> None:
        super().__init__(plain.name, plain.path)
        self._builtins = own_builtins

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self._builtins
        super().exec_module(module)
