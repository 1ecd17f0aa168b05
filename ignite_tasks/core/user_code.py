"""Distinguishes the user's source files from those of libraries."""

import functools
import sysconfig
from pathlib import Path

# Resolved at import: an import hook must not call sysconfig, which itself imports modules.
STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
PROJECT_ROOT = Path(__file__).parents[2]
PROJECT_PACKAGES = ("ignite_tasks", "extensions")


def is_installed_file(path: Path) -> bool:
    in_packages = bool({"site-packages", "dist-packages"} & set(path.parts))
    return in_packages or path.is_relative_to(STANDARD_LIBRARY)


@functools.cache
def is_user_file(filename: str) -> bool:
    path = Path(filename)
    in_project = any(path.is_relative_to(PROJECT_ROOT / package) for package in PROJECT_PACKAGES)
    return not (in_project or is_installed_file(path) or filename.startswith("<frozen "))
