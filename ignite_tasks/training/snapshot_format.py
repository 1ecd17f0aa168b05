"""Reads a snapshot of any format as the current one."""

import json
from pathlib import Path
from typing import Any

import torch

from ignite_tasks.core.atomic_io import replace_non_finite
from ignite_tasks.core.errors import UserError

SNAPSHOT_FORMAT = 2


def read_snapshot(path: Path) -> dict[str, Any]:
    state = torch.load(path, map_location="cpu", weights_only=True)
    if state["format"] > SNAPSHOT_FORMAT:
        raise UserError(f"{path} was written by a newer ignite-tasks. Upgrade to open it.")
    return _migrate_format_1(state) if state["format"] == 1 else state


def _migrate_format_1(old: dict[str, Any]) -> dict[str, Any]:
    entries, iteration = old["extensions"], old["progress"][0]
    for name, entry in entries.items():
        if name.startswith("LogReport"):
            entry["extension"]["log"] = json.dumps(replace_non_finite(entry["extension"]["log"]))
        elif name == "scheduler" or name.removeprefix("scheduler_").isdecimal():
            plateau = {"score": entry.pop("score")} if "score" in entry else {}
            entry["extension"] = {"scheduler": entry["extension"], **plateau}
        elif name.startswith("BestWeights"):
            has_best = entry.get("trigger", {}).get("best", 0) is not None
            entry["extension"] = {"written_iteration": iteration if has_best else None}
    optimizer = {
        "optimizer": old["optimizer"],
        "initial_groups": old["initial_groups"],
        "parameter_names": [],
    }
    pending = [[name, "trigger"] for name in old["pending"]]
    if old["interrupted"]:
        pending[0][1] = "always"
    finished_epoch = old["finished_early_of"]
    return {
        **{key: old[key] for key in ("model", "batchsize", "progress", "previous", "elapsed_time")},
        "format": SNAPSHOT_FORMAT,
        "modes": {"training": {}, "requires_grad": {}},
        "optimizers": {"optimizers": [optimizer], "scalers": {"": old["scaler"]}, "hooks": []},
        "update_model": {},
        "iterator": old["feed"] | {"samplers": []},
        "extensions": {
            "entries": entries,
            "pending": pending,
            "called": [],
            "scored_checksum": None,
        },
        "finished_under": finished_epoch and {"epoch": finished_epoch},
        "has_run_early_end": bool(finished_epoch),
        "ranks": [rank | {"weights": {}, "generators": []} for rank in old["last_update"]],
    }
