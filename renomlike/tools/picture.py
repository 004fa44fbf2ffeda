"""Pictures of graphs, drawn by Graphviz."""

import functools
import threading
from collections.abc import Iterable, Mapping
from typing import Any

from ..base.packages import require
from ..base.tables import Table
from ..core import Node, Variable
from ..core.interception import Interceptor, Run
from ..layers.model import Model
from .notes import Notes

MOST_NODES = 200


class LayerMarks(Interceptor):
    """Notes the innermost Model that each op was called from."""

    def __init__(self) -> None:
        self.notes = Notes()
        self._open: list[tuple[int, str]] = []
        self._paths: dict[int, str] = {}

    def model(self, model: Any, args: tuple, run: Run) -> Any:
        if not self._open:
            self._paths = {id(each): ".".join(path[1:]) for path, each in model._walk()}
        path, kind = self._paths.get(id(model)), type(model).__name__
        self._open.append((id(model), f"{path}: {kind}" if path else ""))
        try:
            return run()
        finally:
            self._open.pop()

    def forward(self, op: type, inputs: tuple, options: dict[str, object], run: Run) -> Any:
        y = run()
        self.notes.add(y, self._open[-1] if self._open and self._open[-1][1] else None)
        return y


class _Lasting(threading.local):
    marks: LayerMarks | None = None  # Set by `SET_MODEL_GRAPH`.


lasting = _Lasting()


class _Listing(Table):
    """The graph as a table, for when there is no program to draw it."""

    _left = 4

    def __init__(self) -> None:
        self.rows = [["Node", "What", "Shape", "Inputs"]]

    def _cells(self) -> tuple[list[list[str]], str]:
        return self.rows, ""


@functools.cache
def _picture_type() -> Any:
    graphviz = require("drawing a graph", "graphviz", "plot")

    class Picture(graphviz.Digraph):  # type: ignore[name-defined]
        listing = _Listing()

        def __repr__(self) -> str:
            return repr(self.listing)

        def _repr_mimebundle_(self, *args: object, **kwargs: object) -> dict[str, Any]:
            try:
                return super()._repr_mimebundle_(*args, **kwargs)
            except graphviz.ExecutableNotFound:
                advice = "<p>Install Graphviz's <code>dot</code> program to see a picture.</p>"
                return {"text/html": self.listing._repr_html_() + advice}

    return Picture


def _label(*lines: str) -> str:
    """Lines that Graphviz shows as they are: never as its escapes, entities or HTML."""
    plain = ("".join(c if c.isprintable() else " " for c in line) for line in lines)
    codes = {ord(c): f"&#{ord(c)};" for c in '&<>"'} | {ord("\\"): "\\\\"}
    return "\\n".join(line.translate(codes) for line in plain)


def draw(
    roots: Iterable[Node], names: Mapping[Any, Node], marks: LayerMarks | None, limit: int
) -> Any:
    """The ``limit`` nodes nearest to the roots, with the edges between them."""
    nodes = list({id(vertex): vertex for vertex in map(Node._as_vertex, roots)}.values())
    numbers = {id(node): number for number, node in enumerate(nodes)}
    for node in nodes:
        for edge in node._record.edges:
            if numbers.setdefault(id(edge), len(nodes)) == len(nodes):
                nodes.append(edge)
    named = {id(node._as_vertex()): str(name) for name, node in names.items()}

    style = {"shape": "box", "style": "filled,rounded", "fontname": "Helvetica", "fontsize": "10"}
    picture = _picture_type()(
        "graph",
        graph_attr={"fontname": "Helvetica", "fontsize": "10", "ranksep": "0.25"},
        node_attr=style | {"height": "0.3"},
        edge_attr={"arrowsize": "0.6"},
    )
    picture.listing = _Listing()
    layers: dict[tuple[int, str], list[int]] = {}
    for number, node in enumerate(nodes[:limit]):
        is_op = bool(node._record.edges)
        what = ": ".join(filter(None, [named.get(id(node)), type(node).__name__]))
        colour = "white" if is_op else "lightblue" if isinstance(node, Variable) else "gray90"
        picture.node(str(number), _label(what, str(node.shape)), fillcolor=colour)
        inputs = [numbers[id(edge)] for edge in node._record.edges]
        sources = [str(each) if each < limit else "more" for each in inputs]
        picture.edges((source, str(number)) for source in sources)
        picture.listing.rows.append([str(number), what, str(node.shape), ", ".join(sources)])
        if marks and is_op and (layer := marks.notes.get(node)):
            weights = [n for n in inputs if n < limit and nodes[n]._owners]
            layers.setdefault(layer, []).extend([number, *weights])
    if len(nodes) > limit:
        rest = f"{len(nodes) - limit:,} more nodes"
        picture.node("more", rest, shape="plaintext", style="")
        picture.listing.rows.append(["more", rest, "", ""])
    for position, ((_, title), members) in enumerate(layers.items()):
        with picture.subgraph(name=f"cluster_{position}") as cluster:
            cluster.attr(label=_label(title), labeljust="l", color="gray60")
            for number in members:
                cluster.node(str(number))
    return picture


def draw_graph(
    node: Node, names: Model | Mapping[str, Node] | None = None, limit: int = MOST_NODES
) -> Any:
    """A picture of the graph behind a Node. Draw it before ``grad()``, which frees the graph.

    It is a ``graphviz.Digraph``: a notebook displays it, and ``render`` writes it to a file.
    Without Graphviz's ``dot`` program a notebook shows a table of the nodes, as ``repr`` does.

    Args:
        node: The result whose history to draw.
        names: Labels, as a dict of Nodes by name, or a Model whose parameters are to be named.
        limit: The most nodes to draw, nearest first.

    Example:
        >>> x = rm.Variable([1.0, 2.0])
        >>> rm.draw_graph(rm.relu(x), {"x": x})
        Node  What         Shape  Inputs
        0     relu         (2,)   1
        1     x: Variable  (2,)
    """
    names = names.parameters() if isinstance(names, Model) else names or {}
    for value in [node, *names.values()]:
        if not isinstance(value, Node):
            raise TypeError(
                f"draw_graph: needs Nodes but got {type(value).__name__}; pass an op's result, "
                "and names as {'x': x}"
            )
    if limit < 1:
        raise ValueError(f"draw_graph: limit must be at least 1, not {limit!r}")
    return draw([node], names, lasting.marks, limit)
