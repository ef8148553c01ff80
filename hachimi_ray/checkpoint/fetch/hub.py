"""Downloads only the text encoders and tokenizers of a model, or of one file, from the Hugging Face hub."""

import logging
import os
import re
import socket
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import tenacity

from hachimi_ray.checkpoint.fetch.copies import Read, copy_encoders, divisible_header, last_mirrored, mirrored
from hachimi_ray.checkpoint.formats.folder_layout import (
    MODEL_INDEXES,
    QUANTIZED_INDEX,
    TELLING_FILES,
    WEIGHT_SUFFIXES,
    files_to_fetch,
    loose_files_left_out,
)
from hachimi_ray.errors import CheckpointError

logger = logging.getLogger(__name__)

T = TypeVar("T")

FILE_SCHEME = "hf://"

_FILE = re.compile(r"hf://(?P<repo>[\w.-]+/[\w.-]+)(@(?P<revision>[^/]+))?/(?P<path>.*[^/])")
_TIMEOUT_SECONDS = 10
_RETRY_SECONDS = 60
_NODE_RETRY_SECONDS = 330  # the hub's rate limit resets every five minutes, and a failure ends the job
_MARKER_FILES = (
    *MODEL_INDEXES,
    QUANTIZED_INDEX,
    *TELLING_FILES,
    "tokenizer/tokenizer_config.json",
    "tokenizer_2/tokenizer_config.json",
    "tokenizer_config.json",
)


class HubUnavailableError(CheckpointError):
    """The hub can't be reached or refuses the request, and this machine has no copy."""


@dataclass(frozen=True)
class Snapshot:
    """The files that the driver downloaded. Other nodes use this to get the same ones without listing the repo."""

    name: str  # `owner/repo` or `owner/repo@revision`
    tokenizers_only: bool
    commit: str
    paths: tuple[str, ...]
    left_out: tuple[str, ...] = ()  # the loose weight files that were not downloaded


def fetch_from_hub(name: str, tokenizers_only: bool, vet_index: Callable[[Path], None]) -> tuple[Path, Snapshot]:
    """Download `owner/repo` or `owner/repo@revision`, and return its local folder and its snapshot."""
    repo, _, revision = name.partition("@")
    cached = _cached_folder(repo, revision or None, tokenizers_only)
    if not (info := _current(name, has_copy=bool(cached))):
        assert cached
        held = [file.relative_to(cached).as_posix() for file in cached.rglob("*") if file.is_file()]
        paths = files_to_fetch(held, tokenizers_only=tokenizers_only)
        return cached, Snapshot(name, tokenizers_only, cached.name, tuple(paths))

    listed = [file.rfilename for file in info.siblings or ()]
    paths = files_to_fetch(listed, tokenizers_only=tokenizers_only)
    if not paths:
        raise CheckpointError(
            f"{name} on the hub is not in diffusers' layout: it has no text_encoder/ or tokenizer/. "
            f"If it holds a single-file checkpoint or loose encoders, name one as {FILE_SCHEME}{name}/FILE."
        )
    folder, index = Path(), next((name for name in MODEL_INDEXES if name in paths), None)
    # The index comes first, so that another kind of model is refused before its weights are fetched.
    for path in sorted(paths, key=lambda path: path != index):
        folder = _download_current(name, path, info.sha)
        if path == index:
            vet_index(folder)
    return folder, Snapshot(name, tokenizers_only, folder.name, tuple(paths), loose_files_left_out(listed))


def fetch_hub_file(uri: str, *, encoders_only: bool) -> Path:
    """Download `hf://owner/repo/path`, where `@revision` may follow `repo`."""
    from huggingface_hub import try_to_load_from_cache

    if not (named := _FILE.fullmatch(uri)):
        raise CheckpointError(f"{uri} names no file. Give {FILE_SCHEME}owner/name/file, or owner/name for a folder.")
    repo, revision, path = named.group("repo", "revision", "path")
    name, file_name = f"{repo}@{revision}" if revision else repo, Path(path).name
    whole = try_to_load_from_cache(repo, path, revision=revision)
    part = last_mirrored(uri, "encoders") if encoders_only else None
    cached = part / file_name if part else Path(whole) if isinstance(whole, str) else None
    if not (info := _current(name, has_copy=bool(cached))):
        assert cached
        return cached
    if path not in (listed := [file.rfilename for file in info.siblings or ()]):
        similar = ", ".join(each for each in listed if each.endswith(WEIGHT_SUFFIXES)) or "no weights"
        raise CheckpointError(f"{name} on the hub has no file {path}. It has {similar}.")
    if encoders_only and not isinstance(try_to_load_from_cache(repo, path, revision=info.sha), str):
        size, read = _ranged(name, path, info.sha)
        if header := divisible_header(uri, size, read):

            def fill(folder: Path) -> None:
                with (folder / file_name).open("wb") as out:
                    copy_encoders(header, read, out)

            try:
                return mirrored(uri, "encoders", info.sha, fill) / file_name
            except OSError as error:
                raise CheckpointError(
                    f"Can't save {uri} in the cache: {error}. Set HACHIMIMT_CACHE to a writable folder with room."
                ) from error
    return _download_current(name, path, info.sha) / path


def _current(name: str, *, has_copy: bool) -> Any:
    """The hub's listing of a repository, or None if it does not answer and this machine has a copy."""
    from huggingface_hub import HfApi

    repo, _, revision = name.partition("@")
    # Start with one request that has a time limit, because a download would retry for minutes.
    ask = partial(HfApi().model_info, repo, revision=revision or None, timeout=_TIMEOUT_SECONDS)
    try:
        return ask() if has_copy else _retrying(ask, name, _is_busy, _RETRY_SECONDS)
    except Exception as error:  # the hub's HTTP client, and so its errors, differ between versions
        if not has_copy:
            raise _unavailable(name, error) from error
        logger.info("The hub did not confirm %s, so this machine's copy is used.", name)
        return None


def _ranged(name: str, path: str, commit: str) -> tuple[int, Read]:
    """A file's size, and a function that reads a part of it."""
    from huggingface_hub import get_hf_file_metadata, get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

    url = hf_hub_url(name.partition("@")[0], path, revision=commit)

    def asked(request: Callable[[], T]) -> T:
        try:
            return _retrying(request, name, _is_transient, _RETRY_SECONDS)
        except CheckpointError:
            raise
        except Exception as error:
            raise _unavailable(name, error) from error

    def part(offset: int, length: int) -> bytes:
        headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + length - 1}", "Accept-Encoding": "identity"}
        with get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=60) as reply:
            hf_raise_for_status(reply)
            if reply.status_code != 206:
                raise CheckpointError(f"The hub does not serve parts of {path}. Download it, and give its path.")
            return bytes(reply.read())

    size = asked(partial(get_hf_file_metadata, url)).size or 0
    return size, lambda offset, length: asked(partial(part, offset, length)) if length else b""


def fetch_snapshot(snapshot: Snapshot) -> Path:
    """Download the files that the driver did, and return their folder. Cached files need no request to the hub."""
    folder = Path()
    for path in snapshot.paths:
        folder = _download(snapshot.name, path, snapshot.commit, snapshot.commit, _NODE_RETRY_SECONDS)
    return folder


def _download_current(name: str, path: str, commit: str) -> Path:
    # Download by branch and not by commit, so that the cache can resolve the name when the hub is down.
    folder = _download(name, path, commit, name.partition("@")[2] or None, _RETRY_SECONDS)
    # If the commit differs, the branch has moved, or the request failed and an older copy was returned.
    return folder if folder.name == commit else _download(name, path, commit, commit, _RETRY_SECONDS)


def _download(name: str, path: str, commit: str | None, revision: str | None, retry_seconds: float) -> Path:
    """Fetch one file unless the cache has it at `commit`, and return its snapshot's folder."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    repo = name.partition("@")[0]
    file = try_to_load_from_cache(repo, path, revision=commit)
    try:
        if not isinstance(file, str):
            file = _retrying(
                partial(hf_hub_download, repo, path, revision=revision), name, _is_transient, retry_seconds
            )
    except Exception as error:
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
            raise CheckpointError(
                f"Can't save {name} in the hub's cache: {error}. Set HF_HOME to a writable folder with room."
            ) from error
        raise _unavailable(name, error) from error
    return Path(file).parents[path.count("/")]


def _retrying(request: Callable[[], T], name: str, should_retry: Callable[[BaseException], bool], seconds: float) -> T:
    def announce(state: tenacity.RetryCallState) -> None:
        if state.attempt_number == 1:
            logger.info("The hub is busy or does not answer. Retrying %s.", name)

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(should_retry),
        # The jitter spreads out nodes that joined together.
        wait=tenacity.wait_random_exponential(multiplier=0.5, max=20),
        stop=tenacity.stop_after_delay(float(os.environ.get("HACHIMIMT_RETRY_SECONDS", seconds))),
        before_sleep=announce,
        reraise=True,
    )(request)


def _is_busy(error: BaseException) -> bool:
    """Narrower than `_is_transient`, so that a machine without a network fails immediately."""
    return _status(error) in (408, 429, 500, 502, 503, 504) or "ReadTimeout" in _kinds(error)


def _is_transient(error: BaseException) -> bool:
    from huggingface_hub import constants

    # Xet's downloader reports a failed connection as a RuntimeError.
    broken = _kinds(error) & {"TransportError", "ConnectionError", "TimeoutError", "RuntimeError"}
    return _is_busy(error) or bool(broken and not constants.HF_HUB_OFFLINE)


def _kinds(error: BaseException) -> set[str]:
    """The classes of an error and its cause, by name, since the hub's HTTP library differs between its versions."""
    return {kind.__name__ for each in (error, error.__cause__) for kind in type(each).__mro__}


def _status(error: BaseException) -> int:
    return getattr(getattr(error, "response", None) or getattr(error.__cause__, "response", None), "status_code", 0)


def _cached_folder(repo: str, revision: str | None, tokenizers_only: bool) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    for path in _MARKER_FILES:
        if isinstance(cached := try_to_load_from_cache(repo, path, revision=revision), str):
            snapshot = Path(cached).parents[path.count("/")]
            last = max(snapshot.glob("text_encoder*"), default=snapshot)  # the folder that is fetched last
            if tokenizers_only or any(file.suffix in WEIGHT_SUFFIXES for file in last.iterdir()):
                return snapshot
    return None


def _unavailable(name: str, error: BaseException) -> HubUnavailableError:
    from huggingface_hub import constants, errors

    from hachimi_ray.location import redact

    status = _status(error)
    if isinstance(error, errors.OfflineModeIsEnabled):
        text = f"{name} is not on this machine, and HF_HUB_OFFLINE forbids fetching it. Unset that, or give a path."
    elif isinstance(error, errors.GatedRepoError):
        text = f"The hub refuses {name}, which is gated. Accept its terms on its page. {_token_advice()}"
    elif isinstance(error, errors.RevisionNotFoundError):
        text = f"The hub has no revision {name.partition('@')[2]} of {name.partition('@')[0]}. Check its spelling."
    elif isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError) or status == 404:
        text = (
            f"{name} is neither a local path nor a model on the hub. Check its spelling, or whether it is private. "
            f"{_token_advice()}"
        )
    elif status in (401, 403):
        text = f"The hub refuses access to {name} (HTTP {status}). {_token_advice()}"
    elif status:
        text = f"The hub failed to serve {name} (HTTP {status}). Try again later, or give a local path."
    else:
        text = (
            f"{name} is not a local path, and the hub at {redact(constants.ENDPOINT)} can't be reached "
            f"({type(error).__name__}). Check the network, or give a local path."
        )
    return HubUnavailableError(text)


def _token_advice() -> str:
    from huggingface_hub import get_token

    node = socket.gethostname()
    cause = f"The token on {node} has no access to it" if get_token() else f"The machine {node} has no token"
    return (
        f"{cause}: set HF_TOKEN there, or run `hf auth login`. On a cluster, every node downloads the model itself, "
        "so each needs the token before `ray start`."
    )
