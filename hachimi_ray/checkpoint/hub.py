"""Fetching the encoders and tokenizers, and nothing else, from the Hugging Face hub."""

import logging
from pathlib import Path

from hachimi_ray.checkpoint.folder import read_model_index
from hachimi_ray.checkpoint.layout import MODEL_INDEX, QUANTIZED_INDEX, files_to_fetch
from hachimi_ray.errors import CheckpointError

logger = logging.getLogger(__name__)

_PATIENCE = 10  # seconds
_LANDMARKS = (MODEL_INDEX, QUANTIZED_INDEX, "tokenizer_2/tokenizer_config.json")
_LAST_FETCHED = ("text_encoder_2/*.safetensors", "text_encoder_2/*.bin", "*.safetensors")


class HubUnavailableError(CheckpointError):
    """The hub can't be reached or refuses the request, and this machine has no copy."""


def fetch_from_hub(name: str, *, tokenizers_only: bool) -> Path:
    """The local snapshot of `owner/repo` or `owner/repo@revision`."""
    from huggingface_hub import HfApi

    repo, _, revision = name.partition("@")
    try:
        # One question with a time limit, where a download would retry for minutes.
        info = HfApi().model_info(repo, revision=revision or None, timeout=_PATIENCE)
    except Exception as error:  # the hub's HTTP client, and so its errors, differ between versions
        if snapshot := _cached_snapshot(repo, revision or None, tokenizers_only):
            logger.info("The hub gave no answer for %s, so the copy on this machine is used.", name)
            return snapshot
        raise _unavailable(name, error) from error

    listed = [file.rfilename for file in info.siblings or ()]
    paths = files_to_fetch(listed, tokenizers_only=tokenizers_only)
    if not paths:
        raise CheckpointError(
            f"{name} on the hub is not an SDXL model in diffusers' layout: it has no text_encoder_2/ or tokenizer_2/. "
            "If it holds a single-file checkpoint, download that file and give its path."
        )
    snapshot = Path()
    # The index comes first, so that another kind of model is refused before its weights are fetched.
    for path in sorted(paths, key=lambda path: path != MODEL_INDEX):
        snapshot = _download(name, path, info.sha).parents[path.count("/")]
        if path == MODEL_INDEX:
            read_model_index(snapshot, name)
    return snapshot


def _download(name: str, path: str, commit: str | None) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    repo, _, revision = name.partition("@")
    if isinstance(cached := try_to_load_from_cache(repo, path, revision=commit), str):
        return Path(cached)
    try:
        # Asked for by branch and not by commit, so that the cache can answer when the hub does not.
        return Path(hf_hub_download(repo, path, revision=revision or None))
    except Exception as error:
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
            raise CheckpointError(
                f"Can't save {name} in the hub's cache: {error}. Set HF_HOME to a writable folder with room."
            ) from error
        raise _unavailable(name, error) from error


def _cached_snapshot(repo: str, revision: str | None, tokenizers_only: bool) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    for path in _LANDMARKS:
        if isinstance(cached := try_to_load_from_cache(repo, path, revision=revision), str):
            snapshot = Path(cached).parents[path.count("/")]
            if tokenizers_only or any(any(snapshot.glob(pattern)) for pattern in _LAST_FETCHED):
                return snapshot
    return None


def _unavailable(name: str, error: BaseException) -> HubUnavailableError:
    from huggingface_hub import constants, errors

    sign_in = "sign in with `hf auth login` or set HF_TOKEN"
    status = getattr(getattr(error, "response", None) or getattr(error.__cause__, "response", None), "status_code", 0)
    if isinstance(error, errors.OfflineModeIsEnabled):
        text = f"{name} is not on this machine, and HF_HUB_OFFLINE forbids fetching it. Unset that, or give a path."
    elif isinstance(error, errors.GatedRepoError):
        text = f"The hub refuses {name}, which is gated. Accept its terms on its page, then {sign_in}."
    elif isinstance(error, errors.RevisionNotFoundError):
        text = f"The hub has no revision {name.partition('@')[2]} of {name.partition('@')[0]}. Check its spelling."
    elif isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError) or status == 404:
        text = (
            f"{name} is neither a local path nor a model on the hub. Check its spelling; if it is private, {sign_in}."
        )
    elif status in (401, 403):
        text = f"The hub refuses access to {name} (HTTP {status}). Give a local path, or {sign_in}."
    elif status:
        text = f"The hub failed to give {name} (HTTP {status}). Try again later, or give a local path."
    else:
        text = (
            f"{name} is not a local path, and the hub at {constants.ENDPOINT} can't be reached "
            f"({type(error).__name__}). Check the network, or give a local path."
        )
    return HubUnavailableError(text)
