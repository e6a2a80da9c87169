"""Files from URLs and from the Hugging Face hub."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from threading import Event, Thread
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
    """A path as it is, or the copy of a URL in torch's cache."""
    if not is_url(source):
        return Path(source).expanduser()
    url = str(source)
    if urlsplit(url).scheme not in ("http", "https"):
        raise UserError(f"{url} is neither a path nor an http(s) URL. Download it first.")
    folder = Path(torch.hub.get_dir(), "checkpoints", hashlib.sha256(url.encode()).hexdigest()[:16])
    file = folder / (Path(urlsplit(url).path).name or "weights")
    if not file.is_file():
        folder.mkdir(parents=True, exist_ok=True)
        try:
            torch.hub.download_url_to_file(url, str(file), progress=False)
        except OSError as error:
            raise UserError(f"Could not download {url}: {first_line(error)}.") from error
    return file


def repository_file(name: str, filename: str) -> Path | None:
    """A file of a folder or a hub repository, or None if it has no such file."""
    if Path(name).is_dir():
        return Path(name, filename) if Path(name, filename).is_file() else None
    try:
        with hub_access():
            return Path(huggingface_hub.hf_hub_download(name, filename))
    except EntryNotFoundError as error:
        if is_gated(error):
            raise
        return None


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
    """Only the cache is used if the hub does not answer. Its client would retry for minutes."""
    before = constants.HF_HUB_OFFLINE
    constants.HF_HUB_OFFLINE = not hub_answers()
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before


def hub_answers() -> bool:
    return not constants.HF_HUB_OFFLINE and _answers(constants.ENDPOINT)


@cache
def _answers(endpoint: str) -> bool:
    def ask() -> None:
        with suppress(Exception):  # the client's errors depend on its version
            huggingface_hub.get_session().head(endpoint, timeout=HUB_PATIENCE)
            answered.set()

    answered = Event()
    # The client's limit holds for each of a host's addresses, and not for looking them up.
    thread = Thread(target=ask, daemon=True)
    thread.start()
    thread.join(HUB_PATIENCE)
    return answered.is_set()
