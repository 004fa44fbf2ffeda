"""Downloading from Hugging Face."""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType

from ..base.packages import require


@contextlib.contextmanager
def client(action: str, name: str, way_out: str) -> Iterator[ModuleType]:
    """``huggingface_hub``, with its errors turned into ones that name the way out."""
    errors = require(action, "huggingface_hub.errors")
    try:
        with warnings.catch_warnings():  # In a notebook without widgets, a text bar will do.
            warnings.filterwarnings("ignore", "IProgress not found")
            yield require(action, "huggingface_hub")
    except errors.LocalEntryNotFoundError as error:
        raise ConnectionError(
            f"{action}: {name} is not in the local cache, and Hugging Face cannot be reached or "
            f"refuses it; connect, or {way_out}"
        ) from error
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        raise ValueError(
            f"{action}: {name!r} is not a local path, and Hugging Face gives no weights under that "
            f"name ({error}); check the spelling, or log in if the model is gated"
        ) from error


def snapshot(action: str, name: str, files: Sequence[str], revision: str | None) -> Path:
    """The folder in the local cache, with those of these files that the model has."""
    with client(action, name, "fetch it elsewhere and pass its folder") as hub:
        bar = require(action, "huggingface_hub.utils").tqdm
        # The delay hides the bar if all is in the cache.
        late = type("Bar", (bar,), {"__init__": functools.partialmethod(bar.__init__, delay=2)})
        options = {"revision": revision, "allow_patterns": list(files), "tqdm_class": late}
        return Path(hub.snapshot_download(name, **options))
