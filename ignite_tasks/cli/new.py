"""Copy a bundled experiment into the current directory, or list them."""

import ast
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ignite_tasks.config.source import FrozenSource
from ignite_tasks.core.errors import UserError, format_suggestion
from ignite_tasks.launcher.run_setup import list_bundled_experiments


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME")


def run(options: Namespace) -> None:
    bundled = list_bundled_experiments()
    if options.name is None:
        for name, path in bundled.items():
            summary = (ast.get_docstring(ast.parse(path.read_bytes())) or "").partition("\n")[0]
            print(f"{name:{max(map(len, bundled))}}  {summary}")
        return
    name = options.name.removesuffix(".py")
    if name not in bundled:
        raise UserError(
            f"There is no bundled experiment {name!r}.{format_suggestion(name, bundled)}"
        )
    source = FrozenSource.capture_file(bundled[name])
    source_files = [source.files[module_name] for module_name in source.list_lineage()]
    files = {file.origin.name: file.content for file in source_files}
    for filename, content in files.items():
        # An unchanged base file from an earlier `new` is reused.
        is_base = filename != f"{name}.py" and Path(filename).is_file()
        if Path(filename).exists() and not (is_base and Path(filename).read_bytes() == content):
            raise UserError(f"{filename} already exists. Move it, or use another directory.")
    for filename, content in files.items():
        if not Path(filename).exists():
            Path(filename).write_bytes(content)
            print(f"Wrote {filename}")
    print(f"To train: ignite-tasks train {name}.py")
