"""The Hugging Face hub: downloads, and what its refusals mean."""

import errno
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, HFValidationError, RepositoryNotFoundError
from tqdm import tqdm

from shards.protocol.errors import SetupError

log = logging.getLogger("lapstrake")
RETRY_SECONDS = (1, 4, 15)  # Serve gives up on a deployment after three failed starts, so retry here
DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)

OnBytes = Callable[[int], None]  # hears how many bytes of a file have arrived so far


class DownloadError(SetupError):
    """A model's file is not to be had now. That may change with no change of the config."""


def download(model: str, name: str, revision: str | None, on_bytes: OnBytes | None = None) -> Path | None:
    """None where there is no such file. A refusal or an outage is an error, lest an optional file seem absent."""
    pauses = list(RETRY_SECONDS)
    while True:
        try:
            return _fetch(model, name, revision, on_bytes)
        except HFValidationError:  # not the form of a hub id
            return None
        except Exception as error:
            answer = _http_error_behind(error)
            if _means_absent(answer, name):
                return None
            failure = f"Could not download {name!r} of {model!r}"
            cause = _lasting_cause(error, answer)
            if cause:
                raise DownloadError(f"{failure}. {cause}") from error
            if not pauses:
                raise DownloadError(
                    f"{failure} ({_quote(answer) if answer else type(error).__name__}): "
                    "check the network and the free disk space, or set `model` to a folder."
                ) from error
            time.sleep(pauses.pop(0))


def exists(model: str, name: str, revision: str | None) -> bool | None:
    """Without a download. None where the hub does not say: a download then tells why."""
    try:
        get_hf_file_metadata(hf_hub_url(model, name, revision=revision))
    except Exception as error:
        return False if _means_absent(_http_error_behind(error), name) else None
    return True


def size(model: str, name: str, revision: str | None) -> int:
    """In bytes, without a download. 0 where the hub does not say: a download then tells why."""
    try:
        return get_hf_file_metadata(hf_hub_url(model, name, revision=revision)).size or 0
    except Exception:
        return 0


def _fetch(model: str, name: str, revision: str | None, on_bytes: OnBytes | None) -> Path | None:
    known = try_to_load_from_cache(model, name, revision=revision)
    if known is not None and not isinstance(known, str):  # cached as "does not exist"
        return None
    if constants.HF_HUB_OFFLINE and known is None:
        log.warning("%s of %s is not cached, and with HF_HUB_OFFLINE set it counts as absent", name, model)
        return None
    if on_bytes:
        return Path(hf_hub_download(model, name, revision=revision, tqdm_class=_silent_bar(on_bytes)))
    if name.endswith(".safetensors"):
        log.info("Downloading %s of %s", name, model)
    return Path(hf_hub_download(model, name, revision=revision))


def _silent_bar(on_bytes: OnBytes) -> type[tqdm]:
    """The hub's client reports progress only to a class of progress bars."""

    class Bar(tqdm):
        def __init__(self, **options: Any) -> None:
            super().__init__(disable=True, initial=options.get("initial", 0), total=options.get("total"))

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            on_bytes(int(self.n))

        def update_transfer(self, n: float | None = 1) -> None:
            """With this, Xet makes no second bar for its compressed bytes."""

        def set_transfer_postfix_str(self, text: str, refresh: bool = True) -> None:
            pass

    return Bar


def _http_error_behind(error: BaseException | None) -> HfHubHTTPError | None:
    """The client wraps most of the hub's answers in an error of its own, which blames the connection."""
    while error is not None and not isinstance(error, HfHubHTTPError):
        error = error.__cause__
    return error


def _means_absent(answer: HfHubHTTPError | None, name: str) -> bool:
    if isinstance(answer, GatedRepoError):
        return False
    if isinstance(answer, RepositoryNotFoundError):
        # config.json is asked for first. Once that is cached the repository exists, and is hidden from this token.
        return name == "config.json"
    return answer is not None and answer.response.status_code == 404


def _lasting_cause(error: Exception, answer: HfHubHTTPError | None) -> str | None:
    """A sentence on a failure that trying again would not mend."""
    if answer is None:
        if isinstance(error, OSError) and error.errno in DISK_FAULTS:
            return f"The cache {constants.HF_HUB_CACHE} cannot be written ({error.strerror}): mend it, or move HF_HOME."
        return None
    if answer.response.status_code == 402:
        return f"The download allowance is used up ({_quote(answer)}): raise it, wait, or set `model` to a folder."
    offline = "or set HF_HUB_OFFLINE=1 if the whole model is cached"
    if isinstance(answer, GatedRepoError):
        return f"The model is gated ({_quote(answer)}): set HF_TOKEN to a token that was granted access, {offline}."
    if answer.response.status_code in (401, 403, 404):
        return f"Access was refused ({_quote(answer)}): set HF_TOKEN to a valid token that may read it, {offline}."
    return None


def _quote(answer: HfHubHTTPError) -> str:
    words = " ".join((answer.server_message or "").split())[:300]
    return f"the hub answered {answer.response.status_code}" + (f": {words}" if words else "")
