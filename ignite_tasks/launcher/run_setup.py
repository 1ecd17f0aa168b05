"""Creates or reopens the directory in which `train` works. Nothing here imports torch."""

import ast
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from ignite_tasks.config.overrides import Overrides, resolve_override_paths
from ignite_tasks.config.source import FrozenSource
from ignite_tasks.core.atomic_io import write_json
from ignite_tasks.core.errors import UserError, format_suggestion, print_note
from ignite_tasks.runs.directory import SETUP_FILES, RunDirectory, find_run, make_directory
from ignite_tasks.runs.lock import LOCK_FILE
from ignite_tasks.runs.record import FORMAT, RECORD_FILE, build_process_record
from ignite_tasks.runs.snapshots import (
    NO_SNAPSHOT_MARKER,
    find_newest_snapshot,
    list_snapshots,
    verify_snapshot,
)

RESULT_FILES = ("log", "best.pt", "model.pt")
UNNAMED_EXPERIMENT = "run"


@dataclass
class ResumePlan:
    """A locked run directory, and where in it training starts."""

    run: RunDirectory
    source: FrozenSource | None  # None for objects that were given to `run_experiment`
    overrides: dict[str, str]
    is_new: bool = False
    snapshot: Path | None = None
    previous_overrides: dict[str, str] = field(default_factory=dict)
    is_finished: bool = False
    uses_gpu: bool = False  # set before the experiment is imported


def list_bundled_experiments() -> dict[str, Path]:
    """The files by name. They are inside the package in a wheel, and next to it in a checkout."""
    package = Path(__file__).parents[1]
    parent = package if (package / "experiments").is_dir() else package.parent
    return {path.stem: path for path in sorted(parent.glob("experiments/*.py"))}


def find_experiment(name: str) -> Path:
    """The file `name` or `name`.py, or else the bundled experiment of that name."""
    for path in (Path(name), Path(f"{name}.py")):
        if path.is_file():
            return path
    if (Path(name) / RECORD_FILE).exists():
        raise UserError(f"{name} is a run. To continue it: --resume {name}")
    if name in (bundled := list_bundled_experiments()):
        return bundled[name]
    known = [*map(str, Path(name).parent.glob("*.py")), *(bundled if "/" not in name else ())]
    raise UserError(f"There is no experiment file {name}.{format_suggestion(name, known)}")


def create_run(
    stack: ExitStack,
    experiment: Path | None,
    overrides: dict[str, str],
    out: Path,
    name: str | None,
) -> ResumePlan:
    """Create a run, or reopen the one that has this name.

    Args:
        stack: Holds the run's lock until it is closed.
        experiment: The file, or None for objects that were given to `run_experiment`.
        overrides: The `--set` values as typed.
        out: The parent of the run directories.
        name: The run's name, or None for the next number.
    """
    source = FrozenSource.capture_file(experiment) if experiment else None
    if source:
        Overrides(source, overrides)  # refuses a wrong --set before anything is created
    if name is None:
        run = RunDirectory.create_numbered(
            out, experiment.stem if experiment else UNNAMED_EXPERIMENT
        )
    else:
        run = _make_named_directory(out, name)
    stack.enter_context(run.acquire_lock())
    if run.has_record():
        return _reopen_named_run(run, source, overrides)
    run.remove_setup_files()
    (run.path / NO_SNAPSHOT_MARKER).touch()
    if source:
        source.save_files(run.path)
    record = {
        "format": FORMAT,
        "status": "running",
        **build_process_record(),
        "command": sys.orig_argv,
        "launch_directory": str(Path.cwd()),
        "experiment": experiment and str(experiment),
        "created": time.time(),
        "git_commit": _read_git_commit(experiment.parent if experiment else Path.cwd()),
        "drawn_seed": secrets.randbits(31),
        "launch_overrides": overrides,
        "overrides": overrides,
    }
    write_json(run.path / RECORD_FILE, record)
    return ResumePlan(run, source, overrides, is_new=True)


def _make_named_directory(out: Path, name: str) -> RunDirectory:
    if Path(name).is_absolute() or ".." in Path(name).parts or not Path(name).parts:
        raise UserError(
            f"--name takes a name, not the path {name!r}. Choose the directory with -o."
        )
    make_directory(out / name)
    run = RunDirectory(out / name)
    foreign = [path.name for path in run.path.iterdir() if not path.name.startswith(".")]
    if (run.path / LOCK_FILE).exists():  # a launch that was killed before it wrote its record
        foreign = [filename for filename in foreign if filename not in SETUP_FILES]
    if foreign and not run.has_record():
        raise UserError(
            f"{run.display_path} holds other files and is not a run. Use another --name."
        )
    return run


def reopen_run(
    stack: ExitStack, target: str, overrides: dict[str, str], out: Path, experiment: Path | None
) -> ResumePlan:
    """Reopen the run or snapshot `target`. The other arguments are as for `create_run`."""
    snapshot = Path(target) if Path(target).is_file() else None
    run = find_run(snapshot.parent if snapshot else target, out)
    source = FrozenSource.from_run(run)
    if snapshot and snapshot.resolve() not in list_snapshots(run.path).values():
        raise UserError(f"{snapshot} is not a snapshot. To start from it: --set weights={snapshot}")
    if experiment and experiment.name != Path(run.record["experiment"]).name:
        raise UserError(
            f"{run.display_path} is a run of {run.record['experiment']}, not of {experiment}."
        )
    stack.enter_context(run.acquire_lock())
    overrides = resolve_override_paths(overrides, Path(run.record["launch_directory"]))
    return _plan_resume(run, source, overrides, snapshot and snapshot.resolve())


def _plan_resume(
    run: RunDirectory,
    source: FrozenSource,
    new_overrides: dict[str, str],
    requested_snapshot: Path | None,
) -> ResumePlan:
    record = run.record
    previous = record["overrides"]
    overrides = previous | new_overrides
    if Overrides(source, overrides).literals == Overrides(source, previous).literals:
        overrides = previous
    is_unchanged = overrides == previous and requested_snapshot in (
        None,
        find_newest_snapshot(run.path),
    )
    if record["status"] == "finished" and is_unchanged:
        return ResumePlan(run, source, overrides, is_finished=True)
    return ResumePlan(
        run, source, overrides, False, _select_snapshot(run, requested_snapshot), previous
    )


def _select_snapshot(run: RunDirectory, requested: Path | None) -> Path | None:
    """The newest intact snapshot up to `requested`, or None if the run has never written one."""
    candidates = list(list_snapshots(run.path).values())
    candidates = candidates[: candidates.index(requested) + 1] if requested else candidates
    for path in reversed(candidates):
        if verify_snapshot(path):
            return path
        print_note(f"{path} is damaged.")
    log = run.path / "log"
    has_results = any(run.path.glob("*.pt")) or log.exists() and b"{" in log.read_bytes()
    if candidates or has_results and not (run.path / NO_SNAPSHOT_MARKER).exists():
        raise UserError(
            f"{run.display_path} has no {'intact ' * bool(candidates)}snapshot left, and starting "
            "over would overwrite its results. Start a new run, with --set weights=FILE to keep "
            "its weights."
        )
    return None


def archive_later_results(plan: ResumePlan) -> None:
    """Move the snapshots after the selected one aside, with a copy of their results."""
    out = plan.run.path
    snapshots = list(list_snapshots(out).values())
    if plan.snapshot and (later := snapshots[snapshots.index(plan.snapshot) + 1 :]):
        archive = RunDirectory.create_numbered(out, "superseded").path
        for name in RESULT_FILES:
            if (out / name).exists():
                shutil.copy2(out / name, archive)
        for path in reversed(later):
            path.rename(archive / path.name)
        print_note(f"The results after {plan.snapshot.name} are kept in {archive}.")


def _reopen_named_run(
    run: RunDirectory, source: FrozenSource | None, overrides: dict[str, str]
) -> ResumePlan:
    record = run.record
    if source is None and record["experiment"] is None:
        return ResumePlan(run, None, {}, snapshot=_select_snapshot(run, None))
    frozen = record["experiment"] and FrozenSource.from_run(run)
    if not source or not frozen or _dump_code(source) != _dump_code(frozen):
        difference = f"another experiment, or an earlier version of {record['experiment'] or 'it'}"
    elif Overrides(source, overrides).literals not in [
        Overrides(frozen, record[key]).literals for key in ("launch_overrides", "overrides")
    ]:
        options = " ".join(f"--set {name}={text}" for name, text in record["overrides"].items())
        difference = f"a run with other settings ({options or 'no --set'})"
    else:
        return _plan_resume(run, frozen, {}, None)
    raise UserError(
        f"{run.display_path} holds {difference}. Use another --name, or --resume "
        f"{run.display_path} to continue it."
    )


def _dump_code(source: FrozenSource) -> list[str]:
    return [ast.dump(source.parse_module(name)) for name in source.list_lineage()]


def _read_git_commit(directory: Path) -> str | None:
    if not shutil.which("git"):
        return None
    command = ["git", "-C", str(directory), "rev-parse", "HEAD"]
    result = subprocess.run(command, capture_output=True, text=True)
    return result.stdout.strip() if result.returncode == 0 else None
