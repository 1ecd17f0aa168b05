"""Finds a weights file, and loads it into a model."""

import fnmatch
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn

from ignite_tasks.checkpoints import read_checkpoint
from ignite_tasks.core.errors import DataError, format_truncated_list, print_note
from ignite_tasks.core.tensors import get_network
from ignite_tasks.data.cache import download
from ignite_tasks.data.class_order import match_class_rows
from ignite_tasks.data.experiment_classes import get_experiment_classes
from ignite_tasks.runs.directory import RunDirectory
from ignite_tasks.runs.record import RECORD_FILE, inspect_run

DIRECTORY_FILENAMES = ("best.pt", "model.pt", "model.safetensors", "pytorch_model.bin")
WRAPPER_KEYS = ("state_dict", "model_state", "model_state_dict", "model")
ADVICE = "Name a file with --set weights=FILE, or train from scratch with --set weights=None."


def is_url(source: str | Path) -> bool:
    return bool(re.match(r"https?://", str(source)))


def find_weights(source: str | Path, model: nn.Module) -> Path:
    """The file for a path, a directory, a URL or a name that the model's `fetch_weights` knows."""
    path = Path(source).expanduser()
    fetch_weights = getattr(get_network(model), "fetch_weights", None)
    try:
        if is_url(source):
            return download(str(source))
        if not path.exists() and fetch_weights:
            path = Path(fetch_weights(str(source)) or path)
    except DataError as error:
        raise DataError(f"{error} {ADVICE}") from None
    if (path / RECORD_FILE).exists() and (status := inspect_run(path)[0]["status"]) != "finished":
        raise DataError(
            f"weights={source} names a run whose status is '{status}', not 'finished'. Resume it, "
            f"wait for it with --wait {source}, or name a file such as {path / 'best.pt'}."
        )
    for candidate in (path, *(path / name for name in DIRECTORY_FILENAMES)):
        if candidate.is_file():
            return candidate
    names = ", ".join(DIRECTORY_FILENAMES)
    problem = f"holds none of {names}" if path.is_dir() else "does not exist"
    raise DataError(f"The weights {source} {problem}. {ADVICE}")


def _extract_state(path: Path, state: Any) -> dict[str, Any]:
    """The state dict in a checkpoint, without the prefix that `torch.compile` adds."""
    if isinstance(state, Mapping):
        state = next((state[k] for k in WRAPPER_KEYS if isinstance(state.get(k), Mapping)), state)
    if not isinstance(state, Mapping) or not any(map(torch.is_tensor, state.values())):
        raise DataError(f"{path} holds no state dict.")
    return {_normalize_key(str(key)): value for key, value in state.items()}


def load_weights(
    model: nn.Module, source: str | Path, complete: bool, unused_patterns: Sequence[str] = ()
) -> None:
    """Load a file that was saved from the model or from its bare network.

    If the file and the experiment both name their classes, the output rows are matched by name.

    Args:
        model: Receives the weights. Each of its tensors must be in the file.
        source: What `find_weights` accepts.
        complete: If False, a tensor of another shape, such as a classifier for other classes,
            keeps its initial value, and so does one for which `adapt_weights` gives None.
        unused_patterns: Shell patterns for keys of the file that the model may lack.
    """
    path = find_weights(source, model)
    checkpoint = read_checkpoint(path)
    target, state = _select_target(model, _extract_state(path, checkpoint))
    if adapt_weights := getattr(target, "adapt_weights", None):
        state = dict(adapt_weights(state))
    target_state = target.state_dict(keep_vars=True)
    keys = {_normalize_key(key): key for key in target_state}
    expected = {key: target_state[raw_key] for key, raw_key in keys.items()}
    _fill_tied_keys(state, expected)
    _check_missing_keys(path, state, expected)
    stored_classes = _find_stored_classes(path, checkpoint)
    if stored_classes and (classes := get_experiment_classes()):
        state |= match_class_rows(state, stored_classes, target, classes, complete, path)
    skipped = _find_skipped_keys(path, state, expected, complete)
    _check_unused_keys(path, state, expected, unused_patterns)
    loaded = {keys[key]: state[key] for key in expected if key in state and key not in skipped}
    target.load_state_dict(loaded, strict=False)


def _find_stored_classes(path: Path, checkpoint: Any) -> list[str] | None:
    """An export has its classes in the file, and a run's weights have them in the run."""
    classes = checkpoint.get("classes")
    if path.suffix == ".safetensors":
        with safe_open(path, "pt") as file, suppress(ValueError):
            classes = json.loads((file.metadata() or {}).get("classes", "null"))
    if classes is None and (directory := path.resolve().parent).joinpath(RECORD_FILE).exists():
        classes = RunDirectory(directory).read_learned_values().get("classes")
    return [str(name) for name in classes] if isinstance(classes, list | tuple) else None


def _normalize_key(key: str) -> str:
    return key.replace("_orig_mod.", "")


def _select_target(model: nn.Module, state: dict[str, Any]) -> tuple[nn.Module, dict[str, Any]]:
    """The model or its bare network, whichever the file's keys are relative to."""
    keys = set(map(_normalize_key, model.state_dict()))
    if not state.keys() >= keys:
        state = _remove_prefix(state, "module.")  # DDP's
    network = get_network(model)
    if state.keys() >= keys or network is model or hasattr(model, "adapt_weights"):
        return model, state
    return network, _remove_prefix(state, "network.")


def _remove_prefix(state: dict[str, Any], prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in state.items()}


def _fill_tied_keys(state: dict[str, Any], expected: dict[str, Any]) -> None:
    """safetensors stores a tensor that several layers share under only one of its keys."""
    by_identity = {id(tensor): state[key] for key, tensor in expected.items() if key in state}
    for key, tensor in expected.items():
        if key not in state and id(tensor) in by_identity:
            state[key] = by_identity[id(tensor)]


def _check_missing_keys(path: Path, state: dict[str, Any], expected: dict[str, Any]) -> None:
    required = (key for key in expected if not key.endswith("num_batches_tracked"))
    if missing := [key for key in required if key not in state]:
        raise DataError(
            f"{path} lacks {len(missing)} of the model's {len(expected)} tensors: "
            f"{format_truncated_list(missing, 3)}. It holds {format_truncated_list(state, 3)}. "
            "Is it for another network?"
        )


def _find_skipped_keys(
    path: Path, state: dict[str, Any], expected: dict[str, Any], complete: bool
) -> set[str]:
    """The tensors that keep their initial values."""
    untrained = [key for key in expected if key in state and state[key] is None]
    mismatches = {
        key: f"{key} is {list(state[key].shape)}, not {list(tensor.shape)}"
        for key, tensor in expected.items()
        if torch.is_tensor(state.get(key))
        and not nn.parameter.is_lazy(tensor)
        and state[key].shape != tensor.shape
    }
    if mismatches and (complete or len(mismatches) > len(expected) / 2):
        details = format_truncated_list(mismatches.values(), 3)
        raise DataError(f"{path} does not fit the model: {details}.")
    if untrained and complete:
        raise DataError(f"{path} has no trained values for {format_truncated_list(untrained, 3)}.")
    if untrained or mismatches:
        details = format_truncated_list([*mismatches.values(), *untrained])
        print_note(f"Not loaded from {path.name}, and so as initialised: {details}.")
    return {*untrained, *mismatches}


def _check_unused_keys(
    path: Path, state: dict[str, Any], expected: dict[str, Any], patterns: Sequence[str]
) -> None:
    """A deeper network's file has every key of the model, but its weights do not fit together."""
    unused = [
        key
        for key, value in state.items()
        if key not in expected and torch.is_tensor(value) and value.is_floating_point()
        if not any(fnmatch.fnmatchcase(key, pattern) for pattern in patterns)
    ]
    if not unused:
        return
    if all(re.fullmatch(r"(network\.)?(fc|head|classifier)\.(weight|bias)", key) for key in unused):
        print_note(
            f"Not loaded from {path.name}, as the model has no such head: {', '.join(unused)}."
        )
        return
    raise DataError(
        f"{path} holds {len(unused)} tensors that the model lacks: "
        f"{format_truncated_list(unused)}. "
        "Is it for a larger network? To leave them out deliberately, list patterns for their keys: "
        f"--set unused_weights='{unused[0].rpartition('.')[0] or unused[0]}*'"
    )
