"""Mirrors a data directory with videos that decode fast."""

import json
import multiprocessing
import os
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from tqdm import tqdm

from ignite_tasks.core.atomic_io import PARTIAL_SUFFIX, write_atomically, write_json
from ignite_tasks.core.errors import BadSample, UserError, format_truncated_list, print_note
from ignite_tasks.core.processes import block_stop_signals, set_parent_death_signal
from ignite_tasks.data.files import walk_directory
from ignite_tasks.video.encode import transcode_video
from ignite_tasks.video.files import FRAME_SUFFIXES, LIST_SUFFIXES, is_video, strip_video_suffix
from ignite_tasks.video.manifest import PREPARED_MARKER, Manifest, SourceState, read_source_state

FORMAT = 1
CHUNK_SIZE = 2000  # files submitted to the pool at a time

FilePair = tuple[Path, Path]  # a source file and its copy
Converter = Callable[[FilePair], SourceState | str]  # gives the error message on failure


@dataclass
class PrepareResult:
    written_count: int = 0
    current_count: int = 0
    removed: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


def prepare_dataset(
    source: Path, target: Path, short_side: int, process_count: int
) -> PrepareResult:
    """Bring `target` up to date with `source`. An interrupted call can be repeated.

    Args:
        source: The data directory, which is not modified.
        target: A new or empty directory, or the output of an earlier call.
        short_side: The maximum short side in pixels, or 0 for no limit.
        process_count: The number of transcoding processes.
    """
    plan = _build_copy_plan(source.resolve(), target.resolve())
    _claim_output_directory(source.resolve(), target, short_side)
    manifest = Manifest(target)
    _check_unknown_files(source, plan, manifest)
    pending = [copy for copy, name in plan.items() if not manifest.is_current(copy, source / name)]
    if foreign := [c for c in pending if (target / c).exists() and not manifest.is_own_file(c)]:
        raise UserError(
            f"{target} has files that `prepare` did not write and would overwrite: "
            f"{format_truncated_list(foreign)}. Move them away."
        )
    result = PrepareResult(current_count=len(plan) - len(pending))
    stale = manifest.entries.keys() - plan.keys()
    result.removed = sorted(stale.intersection(manifest.remove_outputs([*stale, *pending])))
    for directory in {(target / copy).parent for copy in plan}:
        directory.mkdir(parents=True, exist_ok=True)
        for leftover in directory.glob(f".*{PARTIAL_SUFFIX}"):
            leftover.unlink()
    for copy in pending:
        manifest.add_entry(copy, None)
    pairs = [(source / plan[copy], target / copy) for copy in pending]
    outcomes = _convert_files(partial(_convert_file, source, short_side), pairs, process_count)
    for outcome, copy in zip(tqdm(outcomes, total=len(pairs), unit="file", disable=None), pending):
        if isinstance(outcome, str):
            result.errors.append(outcome)
        else:
            manifest.add_entry(copy, outcome)
            result.written_count += 1
    return result


def _check_unknown_files(source: Path, plan: dict[str, str], manifest: Manifest) -> None:
    """Report videos that have no source, and adopt the copies that predate the manifest."""
    target = manifest.directory
    outputs = (prefix + name for prefix, names in walk_directory(target) for name in names)
    unknown = [name for name in outputs if name not in manifest.entries]
    problem = format_truncated_list(n for n in unknown if n not in plan and is_video(n))
    if problem and not manifest.exists:
        raise UserError(
            f"{target} has videos without a source in {source}: {problem}. Remove them."
        )
    if problem:
        print_note(f"{target} has videos that `prepare` did not write, and keeps them: {problem}")
    if not manifest.exists:
        for copy in plan.keys() & unknown:
            # A copy has the modification time of its source.
            state = read_source_state(source / plan[copy])
            is_current = abs((target / copy).stat().st_mtime - state.modified_time) <= 1
            manifest.add_entry(copy, state if is_current else None)


def _build_copy_plan(source: Path, target: Path) -> dict[str, str]:
    """Map the relative path of each copy to that of its source."""
    if not source.is_dir():
        raise UserError(f"There is no directory {source}.")
    if target.is_relative_to(source) or source.is_relative_to(target):
        raise UserError(f"{target} and {source} overlap. Choose a DST outside SRC.")
    plan: dict[str, str] = {}
    for prefix, names in walk_directory(source):
        real_source, real_target = (source / prefix).resolve(), (target / prefix).resolve()
        if real_target.is_relative_to(real_source) or real_target.is_relative_to(source):
            raise UserError(f"A link leads from {target / prefix} into SRC. Choose another DST.")
        for name in (prefix + name for name in names):
            if is_video(name) or name.lower().endswith(LIST_SUFFIXES + FRAME_SUFFIXES):
                copy = f"{strip_video_suffix(name)}.mp4" if is_video(name) else name
                if (other := plan.setdefault(copy, name)) != name:
                    raise UserError(f"{other} and {name} would both be {copy}. Rename one.")
    if not any(map(is_video, plan)):
        raise UserError(f"{source} contains no video files.")
    return plan


def _claim_output_directory(source: Path, target: Path, short_side: int) -> None:
    """Refuse a directory that was not written by the same command."""
    settings = {"format": FORMAT, "source": str(source), "short_side": short_side}
    if (target / PREPARED_MARKER).exists():
        earlier = json.loads((target / PREPARED_MARKER).read_bytes())
        if earlier != settings:
            raise UserError(
                f"{target} was prepared from {earlier['source']} with --short-side "
                f"{earlier['short_side']}. Choose another DST."
            )
    elif target.exists() and (
        target.is_file() or any(names for _, names in walk_directory(target))
    ):
        raise UserError(f"{target} contains other files. Choose a new or empty DST.")
    else:
        target.mkdir(parents=True, exist_ok=True)
        write_json(target / PREPARED_MARKER, settings)


def _convert_files(
    convert: Converter, pairs: list[FilePair], process_count: int
) -> Iterator[SourceState | str]:
    """Yield the outcomes in order. After a crash, the first unfinished file is retried alone."""
    position, is_isolated = 0, False
    other_processes = set(multiprocessing.active_children())
    while position < len(pairs):
        chunk = pairs[position : position + (1 if is_isolated else CHUNK_SIZE)]
        context, arguments = multiprocessing.get_context("fork"), (os.getpid(),)
        pool = ProcessPoolExecutor(process_count, context, set_parent_death_signal, arguments)
        try:
            with block_stop_signals():
                outcomes = pool.map(convert, chunk)
            for outcome in outcomes:
                position += 1
                yield outcome
            is_isolated = False
        except BrokenProcessPool:
            if is_isolated:
                position += 1
                yield f"{chunk[0][0]}: the process that converted it crashed or ran out of memory"
            is_isolated = not is_isolated
        finally:
            # First, because a broken pool waits for its workers, and they block SIGTERM.
            for process in set(multiprocessing.active_children()) - other_processes:
                process.kill()
            pool.shutdown(cancel_futures=True)


def _convert_file(source: Path, short_side: int, pair: FilePair) -> SourceState | str:
    original, copy = pair
    state = read_source_state(original)
    try:
        if not state.fingerprint:
            raise BadSample(original, "it is a broken link, or may not be read")
        with write_atomically(copy) as partial_copy:
            if is_video(original.name):
                transcode_video(original, partial_copy, short_side)
            elif original.suffix.lower() in LIST_SUFFIXES:
                # Absolute paths would lead back to the slow files.
                content = original.read_bytes()
                for prefix in (source.absolute(), source.resolve()):
                    content = content.replace(os.fsencode(f"{prefix}/"), b"")
                partial_copy.write_bytes(content)
            else:
                shutil.copyfile(original, partial_copy)
            os.utime(partial_copy, (state.modified_time, state.modified_time))
    except BadSample as error:
        return f"{original}: {error.reason}"
    return state
