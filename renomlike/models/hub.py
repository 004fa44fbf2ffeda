"""Downloading from Hugging Face."""

import contextlib
import warnings
from collections.abc import Iterator
from types import ModuleType

from ..base.packages import require


@contextlib.contextmanager
def client(action: str, name: str, wanted: str) -> Iterator[ModuleType]:
    """``huggingface_hub``, with its errors turned into ones that name the way out."""
    hub = require(action, "huggingface_hub")
    try:
        with warnings.catch_warnings():  # In a notebook without widgets, a text bar will do.
            warnings.filterwarnings("ignore", "IProgress not found")
            yield hub
    except hub.errors.LocalEntryNotFoundError as error:
        raise ConnectionError(
            f"{action}: {name} is not in the local cache, and Hugging Face cannot be reached or "
            f"refuses it; connect, or fetch its {wanted} elsewhere and pass the path"
        ) from error
    except (hub.errors.HfHubHTTPError, hub.errors.HFValidationError) as error:
        raise ValueError(
            f"{action}: {name!r} is not a local path, and Hugging Face gives no {wanted} under "
            f"that name ({error}); check the spelling"
        ) from error
