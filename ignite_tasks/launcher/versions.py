"""The library versions that run.json records."""

import platform
import sys
from contextlib import suppress
from functools import cache
from importlib import metadata, util

from torch import nn

from ignite_tasks.config.source import FrozenSource
from ignite_tasks.core.errors import imported_extras

# Always recorded. The keys are module names, and the values distribution names.
CORE_PACKAGES = {
    "ignite_tasks": "ignite-tasks",
    "extensions": "ignite-tasks",
    "ignite": "pytorch-ignite",
    **{name: name for name in ("torch", "torchvision", "av", "numpy")},
}


def read_versions(source: FrozenSource | None, model: nn.Module) -> dict[str, str]:
    """The versions of Python and of the distributions that the experiment uses.

    Those provide a module that `source` imports, a layer of `model`, or an extra that has been
    imported for it.
    """
    modules = {*imported_extras, *(type(layer).__module__ for layer in model.modules())}
    modules.update(source.list_imports() if source else ())
    names = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names
    names -= {*CORE_PACKAGES, "__main__", *(source.files if source else ())}
    versions = {"python": platform.python_version()}
    distributions = sorted(found for name in names for found in _find_distributions(name))
    for distribution in dict.fromkeys([*CORE_PACKAGES.values(), *distributions]):
        with suppress(metadata.PackageNotFoundError):
            versions[distribution] = metadata.version(distribution)
    return versions


@cache
def _find_distributions(module: str) -> list[str]:
    with suppress(metadata.PackageNotFoundError, ValueError):
        return [metadata.distribution(module).name]
    # The full search reads the file list of every distribution, so local modules avoid it.
    with suppress(ImportError, ValueError):
        if (spec := util.find_spec(module)) is not None:
            locations = [spec.origin or "", *(spec.submodule_search_locations or ())]
            if any("-packages" in location for location in locations):
                return metadata.packages_distributions().get(module, [])
    return []
