"""An MkDocs hook that makes the API reference, so that no public name can be left out.

It chooses the names and writes their signatures; mkdocstrings renders the docstrings.
"""

import inspect
from collections import defaultdict

import renomlike as rm
from renomlike import compat, scipy
from renomlike.cuda.cudnn import Handle
from renomlike.models.decoder import Decoder
from renomlike.models.pretrained import Pretrained

# Each page's title, and the modules whose names it holds. The first match wins.
PAGES = {
    "core": ("Nodes and gradients", ("core", "base", "config", "compat")),
    "activations": ("Activations", ("ops.nn.activation", "ops.nn.gelu", "layers.activation")),
    "losses": (
        "Losses and softmax",
        ("ops.nn.loss", "ops.nn.softmax", "ops.nn.ctc", "layers.loss"),
    ),
    "functions": ("Functions", ("ops",)),
    "initializers": ("Initializers", ("layers.initializers",)),
    "layers": ("Models and layers", ("layers",)),
    "optimizers": ("Optimizers", ("optimizers",)),
    "transforms": ("Transforms", ("transforms",)),
    "scipy": ("renomlike.scipy", ("scipy",)),
    "training": ("Training and data", ("training", "data", "io.checkpoint")),
    "exchange": ("Exchange", ("io",)),
    "pretrained": ("Pretrained models", ("models",)),
    "tools": ("Tools", ("tools",)),
    "cuda": ("The GPU", ("cuda",)),
}
HANDED_OUT = Handle, Pretrained, Decoder  # Classes that users get, but never call.
CONSTANTS = {
    "rm.BATCH_NORMALIZE_FEATUREMAP": ("layers", 'For `BatchNormalize`: `mode="feature"`.'),
    "rm.BATCH_NORMALIZE_ELEMENTWISE": ("layers", 'For `BatchNormalize`: `mode="activation"`.'),
    "rm.DEFAULT_EVENTS": ("training", "The handlers that a `Trainer` has unless given `events`."),
}


class _Text(str):
    __repr__ = str.__str__


def public_names():
    """Each public object, with the names under which it is found."""
    found = defaultdict(list)
    for prefix, module in [("rm", rm), ("rm.cuda", rm.cuda), ("rm.config", rm.config)]:
        for name in module.__all__:
            if callable(value := getattr(module, name)) and name != "precision":
                found[value].append(f"{prefix}.{name}")
    for module in (scipy.integrate, scipy.linalg, scipy.signal, scipy.special):
        for name in set(module.__all__) & vars(module).keys():
            found[getattr(module, name)].append(f"{module.__name__.split('.')[-1]}.{name}")
    found |= {kind: [kind.__name__] for kind in HANDED_OUT}
    return {**found, compat.install: ["renomlike.compat.install"]}


def _signature(value):
    """Without annotations, to keep it short. An op is called with its formula's inputs."""
    is_op = inspect.isclass(value) and issubclass(value, rm.Op) and hasattr(value, "forward")
    if is_op and value.__new__ is rm.Op.__new__:
        value = value.forward
    elif inspect.isclass(value) and issubclass(value, rm.Node):
        value = value.__new__
    elif inspect.isclass(value):
        value = value.__init__ if inspect.isfunction(value.__init__) else lambda: None
    parameters = []
    for each in inspect.signature(value).parameters.values():
        default = each.default
        if " at 0x" in repr(default):
            default = _Text("..." if type(default) is object else f"{type(default).__name__}()")
        if each.name not in ("self", "cls", "xp"):
            parameters.append(each.replace(annotation=each.empty, default=default))
    return str(inspect.Signature(parameters))


def _members(cls, public):
    """The documented methods and properties, but for those of a base that has its own entry."""
    listed = {base for other in cls.__mro__[1:] if other in public for base in other.__mro__}
    seen = set()
    for base in cls.__mro__:
        if base in listed or not base.__module__.startswith("renomlike."):
            continue
        for name, member in vars(base).items():
            member = getattr(member, "fget", getattr(member, "__func__", member))
            is_new = not name.startswith("_") and name not in seen
            if is_new and inspect.isfunction(member) and member.__doc__ and member.__name__ == name:
                seen.add(name)
                yield name, member, isinstance(vars(base)[name], property)


def _entry(heading, call, value, note=""):
    signature = f"```py\n{call}{_signature(value)}\n```\n\n" if call else ""
    return f"{heading}\n\n{signature}{note}::: {value.__module__}.{value.__qualname__}\n\n"


def _scipy_tables():
    """The ufuncs, which are SciPy's own objects, and the distributions."""
    ufuncs = [f"`{name}`" for name in scipy.special.__all__ if name not in vars(scipy.special)]
    rows = [
        f"| `{name}` | `{'`, `'.join(sorted(getattr(scipy.stats, name).methods))}` |\n"
        for name in scipy.stats.__all__
    ]
    return (
        f"## The ufuncs of `special`\n\n{', '.join(ufuncs)}\n\n## `stats`\n\n"
        f"| Distribution | Methods that differentiate |\n|---|---|\n{''.join(rows)}"
    )


def pages():
    """The Markdown of each page, by its file name."""
    texts = {page: f"# {title}\n\n" for page, (title, _) in PAGES.items()}
    public = public_names()
    for value, names in sorted(public.items(), key=lambda item: item[0].__name__.lower()):
        home = value.__module__.removeprefix("renomlike.")
        page = next(page for page, (_, modules) in PAGES.items() if home.startswith(modules))
        name, *aliases = sorted(names, key=lambda name: not name.endswith(value.__name__))
        note = f"Also {', '.join(f'`{alias}`' for alias in aliases)}.\n\n" if aliases else ""
        texts[page] += _entry(f"## `{name}`", value not in HANDED_OUT and name, value, note)
        for label, member, is_property in _members(value, public) if inspect.isclass(value) else ():
            heading = f"### `{value.__name__}.{label}`"
            texts[page] += _entry(heading, not is_property and label, member)
    texts["core"] += "## `rm.config`\n\n::: renomlike.config\n\n"
    texts["scipy"] += _scipy_tables()
    for name, (page, meaning) in CONSTANTS.items():
        texts[page] += f"## `{name}`\n\n{meaning}\n\n"
    return {f"api/{page}.md": text for page, text in texts.items()}


def on_config(config):
    config.nav.append({"API reference": list(pages())})


def on_files(files, config):
    from mkdocs.structure.files import File

    for path, text in pages().items():
        files.append(File.generated(config, path, content=text))
    return files
