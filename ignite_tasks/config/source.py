"""An experiment's frozen source: its file, and the local modules that it imports."""

import ast
import importlib.util
import json
import linecache
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, Self

from ignite_tasks.config.assignments import replace_assignments
from ignite_tasks.core.atomic_io import write_atomically, write_json
from ignite_tasks.core.errors import UserError
from ignite_tasks.core.user_code import PROJECT_PACKAGES, is_installed_file
from ignite_tasks.runs.directory import RunDirectory

MAIN = "__experiment__"


class SourceFile(NamedTuple):
    origin: Path  # its path at launch, which remains the value of `__file__`
    content: bytes


class FrozenSource:
    """Also an import hook, which serves the frozen modules with their settings replaced."""

    def __init__(self, files: dict[str, SourceFile], launch_directory: Path) -> None:
        self.files = files
        self._search_path = [str(files[MAIN].origin.parent), str(launch_directory)]
        self._values_by_module: dict[str, dict[str, Any]] = {}
        self._is_recording = False

    @classmethod
    def capture_file(cls, experiment: Path) -> Self:
        """Read the file and what its import statements reach, without running anything."""
        source = cls({MAIN: SourceFile(experiment.resolve(), experiment.read_bytes())}, Path.cwd())
        source._capture_imports(MAIN)
        source._is_recording = True  # for modules that are imported by a computed name or path
        return source

    @classmethod
    def from_run(cls, run: RunDirectory) -> Self:
        if run.record["experiment"] is None:
            raise UserError(
                f"{run.display_path} was trained from objects given to run_experiment(), so it has "
                "no experiment file. Load its best.pt or model.pt into the model, or call "
                "run_experiment() with the same run_name to continue it."
            )
        try:
            origins = json.loads((run.path / "source" / "origins.json").read_bytes())
            files = {
                name: SourceFile(Path(origin), _get_frozen_path(run.path, name).read_bytes())
                for name, origin in origins.items()
            }
        except FileNotFoundError as error:
            raise UserError(f"{run.path} is incomplete: {error.filename} is missing.") from None
        return cls(files, Path(run.record["launch_directory"]))

    def save_files(self, run: Path) -> None:
        (run / "source").mkdir(exist_ok=True)
        for name, file in self.files.items():
            if not _get_frozen_path(run, name).exists():
                with write_atomically(_get_frozen_path(run, name)) as partial:
                    partial.write_bytes(file.content)
        origins = {name: str(file.origin) for name, file in self.files.items()}
        write_json(run / "source" / "origins.json", origins)

    def parse_module(self, name: str) -> ast.Module:
        origin, content = self.files[name]
        try:
            return ast.parse(content, str(origin))
        except SyntaxError as error:
            line = f"\n    {error.text.strip()}" if error.text else ""
            message = f"SyntaxError in {origin}, line {error.lineno}: {error.msg}{line}"
            raise UserError(message) from None

    def list_lineage(self, name: str = MAIN, variants: Sequence[str] = ()) -> list[str]:
        """`name`, then the modules that it extends with `from base import *`, nearest first."""
        lineage = [name]
        for statement in reversed(self.parse_module(name).body):
            if isinstance(statement, ast.ImportFrom) and statement.names[0].name == "*":
                base = statement.module or ""
                if base in self.files and base not in (*variants, name):
                    lineage += self.list_lineage(base, (*variants, name))
        return list(dict.fromkeys(lineage))

    def list_imports(self) -> list[str]:
        """The dotted names that the import statements of all files refer to."""
        return [
            imported
            for name in self.files
            for imported in _iterate_imports(self.parse_module(name), self._get_package(name))
        ]

    def _capture_imports(self, importer: str) -> None:
        for name in _iterate_imports(self.parse_module(importer), self._get_package(importer)):
            path: Sequence[str] | None = [*self._search_path, *sys.path]
            parts = name.split(".")
            for depth in range(1, len(parts) + 1):
                module = ".".join(parts[:depth])
                # By its last name alone: a namespace package would look for its imported parent.
                spec = PathFinder.find_spec(parts[depth - 1], path) if path else None
                if spec is None or depth == 1 and _is_shadowed(module, spec):
                    break
                path = list(spec.submodule_search_locations or ())
                if spec.origin and module not in self.files:
                    if not self._freeze_if_local(module, spec):
                        break
                    self._capture_imports(module)

    def _get_package(self, name: str) -> str:
        return name if self.files[name].origin.name == "__init__.py" else name.rpartition(".")[0]

    def _freeze_if_local(self, name: str, spec: ModuleSpec) -> bool:
        origin = Path(spec.origin or "")
        is_library = is_installed_file(origin) and origin.parent != self.files[MAIN].origin.parent
        if origin.suffix != ".py" or name.split(".")[0] in PROJECT_PACKAGES or is_library:
            return False
        self.files[name] = SourceFile(origin.absolute(), origin.read_bytes())
        return True

    @contextmanager
    def install_import_hook(self) -> Iterator[None]:
        """Serve the frozen modules in the block, and restore the import system afterwards."""
        if self in sys.meta_path:
            yield
            return
        replaced = {name: sys.modules.pop(name) for name in self.files if name in sys.modules}
        added_paths = [path for path in dict.fromkeys(self._search_path) if path not in sys.path]
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
        sys.path[:0] = added_paths
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            sys.path[:] = [path for path in sys.path if path not in added_paths]
            self._unload_modules()
            sys.modules.update(replaced)

    def _unload_modules(self) -> None:
        for name in self.files:
            sys.modules.pop(name, None)

    def import_main(
        self, values_by_module: dict[str, dict[str, Any]], initial_globals: dict[str, Any]
    ) -> ModuleType:
        """Import the experiment afresh.

        Args:
            values_by_module: The values that replace each module's top-level assignments.
            initial_globals: Settings that no file assigns.
        """
        self._values_by_module = values_by_module
        with self.install_import_hook():
            self._unload_modules()
            module = sys.modules[MAIN] = importlib.util.module_from_spec(self._build_spec(MAIN))
            vars(module).update(initial_globals)
            try:
                self.exec_module(module)
            finally:
                self._is_recording = False
        return module

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        is_candidate = self._is_recording and name not in self.files
        if is_candidate and (spec := PathFinder.find_spec(name, path)):
            self._freeze_if_local(name, spec)
        if name in self.files:
            return self._build_spec(name)
        if any(frozen.startswith(f"{name}.") for frozen in self.files):
            # A directory without __init__.py, which may no longer exist.
            return PathFinder.find_spec(name, path) or ModuleSpec(name, None, is_package=True)
        return None

    def _build_spec(self, name: str) -> ModuleSpec:
        origin = self.files[name].origin
        spec = ModuleSpec(name, self, origin=str(origin))  # type: ignore[arg-type]
        spec.has_location = True
        if origin.name == "__init__.py":
            spec.submodule_search_locations = [str(origin.parent)]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        origin, content = self.files[module.__name__]
        tree = self.parse_module(module.__name__)
        replace_assignments(tree, self._values_by_module.get(module.__name__, {}))
        # Tracebacks then show the frozen lines, even if the file has changed.
        lines = importlib.util.decode_source(content).splitlines(keepends=True)
        linecache.cache[str(origin)] = (len(content), None, lines, str(origin))
        exec(compile(tree, str(origin), "exec", dont_inherit=True), vars(module))


def _get_frozen_path(run: Path, name: str) -> Path:
    return run / "config.py" if name == MAIN else run / "source" / f"{name}.py"


def _is_shadowed(name: str, spec: ModuleSpec) -> bool:
    """Whether `import name` would give another module, which is already imported."""
    return name in sys.modules and getattr(sys.modules[name], "__file__", None) != spec.origin


def _iterate_imports(tree: ast.Module, package: str) -> Iterator[str]:
    package_depth = len(package.split(".")) if package else 0
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= package_depth:
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)
