"""Files from URLs and from the Hugging Face hub."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from threading import Event, Thread
from typing import Any
from urllib.parse import urlsplit

import huggingface_hub
import torch.hub
from huggingface_hub import constants
from huggingface_hub.errors import EntryNotFoundError, GatedRepoError, HfHubHTTPError

from cmtmae_mm.errors import UserError, first_line

HUB_PATIENCE = 10  # seconds


def is_url(source: str | Path) -> bool:
    return "://" in str(source)


def local_path(source: str | Path) -> Path:
    """Returns a path as it is, or the copy of a URL in torch's cache."""
    return _download(str(source)) if is_url(source) else Path(source).expanduser()


def _download(url: str) -> Path:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https"):
        raise UserError(f"{url} is neither a path nor an http(s) URL. Download it first.")
    digest = hashlib.sha256(url.encode()).hexdigest()[:16]  # two URLs may end in the same name
    file = Path(torch.hub.get_dir(), "checkpoints", digest, Path(parts.path).name or "weights")
    if not file.is_file():
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            torch.hub.download_url_to_file(url, str(file), progress=False)
        except OSError as error:
            raise UserError(f"Could not download {url}: {first_line(error)}.") from error
    return file


def repository_file(name: str, filename: str) -> Path | None:
    """Returns a file of a folder or a hub repository, or None if it has no such file."""
    if Path(name).is_dir():
        file = Path(name, filename)
        return file if file.is_file() else None
    try:
        with hub_access():
            return Path(huggingface_hub.hf_hub_download(name, filename))
    except EntryNotFoundError as error:
        if is_gated(error):
            raise
        return None


def repository_json(name: str, filename: str) -> dict[str, Any] | None:
    """Returns the content of a `repository_file` in JSON, or None if there is no such file."""
    file = repository_file(name, filename)
    return json.loads(file.read_bytes()) if file else None


def is_gated(error: BaseException | None) -> bool:
    """Whether the hub withheld a model's files, however a library has wrapped its answer."""
    while error is not None:
        is_forbidden = isinstance(error, HfHubHTTPError) and error.response.status_code == 403
        token_lacks_right = is_forbidden and "gated repositories" in str(error)
        if isinstance(error, GatedRepoError) or token_lacks_right:
            return True
        error = error.__cause__ or error.__context__
    return False


@contextmanager
def hub_access() -> Iterator[None]:
    """Keeps to the cache if the hub does not answer, since its client would retry for minutes."""
    was_offline = constants.HF_HUB_OFFLINE
    constants.HF_HUB_OFFLINE = not hub_answers()
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = was_offline


def hub_answers() -> bool:
    return not constants.HF_HUB_OFFLINE and _answers(constants.ENDPOINT)


@cache
def _answers(endpoint: str) -> bool:
    answered = Event()

    def ask() -> None:
        with suppress(Exception):  # the client's errors depend on its version
            huggingface_hub.get_session().head(endpoint, timeout=HUB_PATIENCE)
            answered.set()

    # The client's timeout holds for each of a host's addresses, and not for looking them up.
    thread = Thread(target=ask, daemon=True)
    thread.start()
    thread.join(HUB_PATIENCE)
    return answered.is_set()
