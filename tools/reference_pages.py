"""MkDocs hooks that generate the reference and add the files outside docs/ to the site."""

import argparse
import ast
import importlib
import re
from collections.abc import Iterator
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

from ignite_tasks.cli import build_parser
from ignite_tasks.config.schema import OPTIONAL_SETTINGS, REQUIRED_SETTINGS

ROOT = Path(__file__).parents[1]
ROOT_PAGES = {"README.md": "index.md", "CONTRIBUTING.md": None, "CHANGELOG.md": None}
PACKAGES = [
    "ignite_tasks",
    "extensions",
    *(f"ignite_tasks.{name}" for name in ("data", "video", "glore", "temporal", "pcl")),
    *(f"ignite_tasks.{name}" for name in ("lipschitz", "captioning", "finetune")),
]
PROTOCOLS = ["DatasetMembers", "ModelMembers", "Progress", "Failure"]


def render_package(name: str) -> Iterator[str]:
    package = importlib.import_module(name)
    yield f"# {name}\n\n{package.__doc__}"
    yield from (f"::: {name}.{member}" for member in sorted(package.__all__, key=str.lower))


def render_members() -> Iterator[str]:
    yield "# Dataset and model members"
    yield from (f"::: ignite_tasks.core.protocols.{name}" for name in PROTOCOLS)


def render_commands() -> Iterator[str]:
    yield "# Commands"
    (commands,) = [a for a in build_parser()._actions if isinstance(a, argparse._SubParsersAction)]
    for name, parser in commands.choices.items():
        parser.color = False
        yield f"## {name}\n\n```text\n{parser.format_help()}```"


def render_settings() -> Iterator[str]:
    yield "# Settings\n\n[Writing experiments](../experiments.md#settings) explains each of these."
    rows = ["| Name | Default | Valid values |", "|---|---|---|"]
    rows += [f"| `{name}` | required | |" for name in REQUIRED_SETTINGS]
    rows += [
        f"| `{name}` | `{setting.default!r}` | {setting.metadata['expected']} |"
        for name, setting in OPTIONAL_SETTINGS.items()
    ]
    yield "\n".join(rows)


def render_experiments() -> Iterator[str]:
    yield "# Bundled experiments\n\n`--set` changes any top-level assignment of these files."
    for path in sorted(ROOT.glob("experiments/*.py")):
        source = path.read_text()
        yield f"## {path.stem}\n\n{ast.get_docstring(ast.parse(source))}\n\n```py\n{source}```"


def render_reference() -> dict[str, Iterator[str]]:
    return {
        "reference/commands.md": render_commands(),
        "reference/settings.md": render_settings(),
        "reference/members.md": render_members(),
        "reference/experiments.md": render_experiments(),
        **{f"reference/{name}.md": render_package(name) for name in PACKAGES},
    }


def on_config(config: MkDocsConfig) -> None:
    config.nav.insert(-1, {"Reference": list(render_reference())})


def on_files(files: Files, config: MkDocsConfig) -> None:
    pages = {name: "\n\n".join(blocks) for name, blocks in render_reference().items()}
    for source, target in ROOT_PAGES.items():
        pages[target or source] = (ROOT / source).read_text().replace("](docs/", "](")
    for path in [ROOT / "LICENSE", *ROOT.glob("examples/*.py")]:
        pages[path.relative_to(ROOT).as_posix()] = path.read_text()
    for name, content in pages.items():
        files.append(File.generated(config, name, content=content))


def on_page_markdown(markdown: str, **_: object) -> str:
    """The site's root is docs/, so links that leave it lose their `../`."""
    return re.sub(r"\]\(\.\./(examples/|CHANGELOG|CONTRIBUTING)", r"](\1", markdown)
