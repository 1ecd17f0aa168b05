"""Downloads and generated data, made once however many ranks and runs ask at the same time."""

import functools
import hashlib
import http.client
import os
import re
import shutil
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from ignite_tasks.core.errors import DataError, print_note

DOWNLOAD_TIMEOUT = 30  # seconds without data
RETRY_DELAYS = (1, 2, 4, 8)  # seconds
RETRIED_STATUSES = (408, 429, 500, 502, 503, 504)
HTML_START = re.compile(
    rb"(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*)?<(!doctype html|!--|html|head|body|meta|script|title)",
    re.I,
)


def get_cache_directory() -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("IGNITE_TASKS_CACHE") or shared / "ignite-tasks").absolute()


def build_once(name: str, build: Callable[[Path], object]) -> Path:
    """The path of a cached file or directory, which is built if it is absent.

    Args:
        name: Its path relative to the cache directory.
        build: Must create the path that it is given.
    """
    target = get_cache_directory() / name
    if target.exists():
        return target
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_name(f".{target.name}.lock")):
        if not target.exists():
            workspace = target.with_name(f".{target.name}.partial")
            shutil.rmtree(workspace, ignore_errors=True)
            workspace.mkdir()
            try:
                build(workspace / target.name)
                os.replace(workspace / target.name, target)
            finally:
                shutil.rmtree(workspace)
    return target


def download(url: str) -> Path:
    """The path of a cached copy of `url`. Temporary server errors are retried.

    Args:
        url: An HTTP or HTTPS address of a file that is not a web page.
    """
    filename = Path(urllib.parse.urlparse(url).path).name
    name = f"downloads/{hashlib.sha256(url.encode()).hexdigest()[:8]}-{filename}"
    cached = get_cache_directory() / name
    if cached.is_file() and _find_content_problem(cached):
        cached.unlink(missing_ok=True)
    return build_once(name, functools.partial(_download_with_retries, url))


def _download_with_retries(url: str, path: Path) -> None:
    print_note(f"Downloading {url}")
    for delay in (*RETRY_DELAYS, None):
        try:
            _fetch_url(url, path)
            break
        except (OSError, http.client.HTTPException) as error:
            if delay is None or not _is_temporary(error):
                raise DataError(f"Could not download {url}: {error}.") from None
            print_note(f"{error}. Retrying in {delay} s.")
            time.sleep(delay)
    if problem := _find_content_problem(path):
        raise DataError(f"Could not download {url}: the server sent {problem}.")


def _fetch_url(url: str, path: Path) -> None:
    with urllib.request.urlopen(url, timeout=DOWNLOAD_TIMEOUT) as response, path.open("wb") as file:
        shutil.copyfileobj(response, file)
        if response.length:  # copyfileobj treats a dropped connection as the end of the file
            raise http.client.IncompleteRead(b"", response.length)


def _is_temporary(error: Exception) -> bool:
    if isinstance(error, urllib.error.HTTPError):
        return error.code in RETRIED_STATUSES
    return isinstance(error, http.client.IncompleteRead | ConnectionResetError)


def _find_content_problem(path: Path) -> str | None:
    """A proxy or a login page answers with status 200 too."""
    with path.open("rb") as file:
        start = file.read(1024)
    if not start:
        return "an empty file"
    is_page = HTML_START.match(start) and path.suffix not in (".html", ".htm")
    return "an HTML page instead of the file" if is_page else None
