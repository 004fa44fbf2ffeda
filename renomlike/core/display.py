"""Showing things as text and in notebooks. Everything that users name is escaped."""

from html import escape
from typing import Any

import numpy as np

_MOST_VALUES = 200


def node_html(node: Any) -> str:
    """A line that says what the Node is, then its values."""
    facts = [str(node.shape), node.dtype.name, "CPU" if node._device is None else "GPU"]
    if node._tracked:
        facts.append("has history" if node._record.inputs else "being trained")
    try:
        values = np.array2string(node._host_value(), separator=", ", threshold=_MOST_VALUES)
    except ValueError as error:  # The graph did not keep them.
        values = str(error)
    return (
        f"<div><b>{escape(type(node).__name__)}</b> {escape(', '.join(facts))}"
        f"<pre>{escape(values)}</pre></div>"
    )
