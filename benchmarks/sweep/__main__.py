"""Times every family of ops, forward and backward, beside PyTorch. The worst ratios come first."""

import argparse
import functools
import statistics
import sys
import traceback
import zlib

import numpy as np
import torch

import renomlike as rm

from .. import ours, peer
from ..report import figure, markdown
from ..timing import SPIN, in_turns
from . import idioms, science  # noqa: F401  They enter their families.
from .cases import FAMILIES, Draw


def random_tensor(shape, dtype):
    """Images are channels-last on the GPU, where both libraries prefer that."""
    x = torch.randn(shape, device=peer.device).to(dtype)
    last = len(shape) == 4 and peer.device == "cuda" and shape[2] == shape[3]
    return x.contiguous(memory_format=torch.channels_last) if last else x


def as_node(tensor):
    """The same values, type and layout."""
    if peer.device == "cpu":
        return rm.constant(tensor.numpy())
    node = rm.constant(rm.from_dlpack(tensor.float()))
    return rm.constant(node.astype("bfloat16") if tensor.dtype == torch.bfloat16 else node)


def both_steps(case, dtype):
    """Forward and backward in each library. Each gives its result and its gradients."""
    given = [random_tensor(x, dtype) if type(x) is tuple else x for x in case.inputs]
    leaf = rm.Variable if peer.device == "cpu" else rm.Node.copy
    nodes = [leaf(as_node(x)) if torch.is_tensor(x) else ours.place(x) for x in given]
    tensors = [x.requires_grad_() if torch.is_tensor(x) else peer.place(x) for x in given]
    leaves = [node for node, x in zip(nodes, given, strict=True) if torch.is_tensor(x)]
    sources = [tensor for tensor in tensors if tensor.requires_grad]
    for node in leaves:
        node._auto_update = True  # Takes a gradient as an activation does, with no op in front.
    function = case.ours if case.peer else functools.partial(case.ours, np)
    reference = case.peer or functools.partial(case.ours, torch)
    if isinstance(reference, torch.nn.Module):
        function.set_auto_update(True)
        sources += reference.to(peer.device).parameters()
    y = reference(*tensors)
    dy = random_tensor(y.shape, y.dtype)
    node_dy = as_node(dy)
    if peer.device == "cpu":  # As inside a network, nothing can write to it, so it is not copied.
        node_dy = +rm.Variable(node_dy)

    def our_step():
        y = function(*nodes)
        if peer.device == "cuda":
            y.get_gpu()  # A pending result that nothing reads is never computed.
        gradients = y.grad(node_dy)
        # As an earlier op would get them. Neither library then copies one that is only a view.
        results = [y, *map(gradients._raw if peer.device == "cpu" else gradients.get, leaves)]
        if peer.device == "cuda":
            for result in results:
                result.get_gpu()
        return results

    def peer_step():
        y = reference(*tensors)
        return [y, *torch.autograd.grad(y, sources, dy)]

    return our_step, peer_step


def difference(our_step, peer_step, count):
    """The largest relative distance between the two libraries' first ``count`` results."""
    distances = []
    for a, b in zip(our_step()[:count], peer_step(), strict=False):
        a, b = torch.tensor(np.array(rm.to_value(a), "f", order="C")), b.detach().float().cpu()
        distances.append(float((a - b).norm() / b.norm()))
    return max(distances)


def wait():
    ours.wait()
    peer.wait()


def measure(name, arguments):
    """Yields each case's ratio and its row of the table."""
    rng = np.random.default_rng([arguments.seed, zlib.crc32(name.encode())])
    for case in FAMILIES[name](
        Draw(rng, arguments.elements or (2**24 if arguments.gpu else 2**20))
    ):
        low = rng.integers(3) == 0 and arguments.gpu and not case.only_float32
        shapes = ", ".join("x".join(map(str, x)) for x in case.inputs if type(x) is tuple)
        label = [f"{name}: {case.name}", shapes + ", bfloat16" * bool(low)]
        try:
            steps = both_steps(case, torch.bfloat16 if low else torch.float32)
            if arguments.check and case.name != "dropout":
                # 16 bits make ties, whose gradient we give to the first and PyTorch shares out.
                distance = difference(*steps, 1 if low and case.name[:4] == "max(" else None)
                if not distance < (0.1 if low else 0.01):
                    print(*label, f"differs by {distance:.2g}", file=sys.stderr)
            a, b = in_turns(steps, wait, count=3, seconds=0.005, rest=0 if arguments.gpu else SPIN)
        except Exception:
            print(*label, traceback.format_exc(-4), file=sys.stderr)
            yield None, [*label, "failed", "", ""]
        else:
            yield a / b, [*label, figure(a), figure(b), f"**{a / b:.2f}**"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(FAMILIES))
    parser.add_argument("--seed", type=int, default=0, help="a new seed is a new test")
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--elements", type=int, help="the size of a typical input")
    parser.add_argument("--check", action="store_true", help="compare the results too")
    arguments = parser.parse_args()
    for side in ours, peer:
        side.start("tf32" if arguments.gpu else "cpu")

    results = [result for name in arguments.families for result in measure(name, arguments)]
    results.sort(key=lambda result: -(result[0] or np.inf))
    print(markdown(["Op", "Inputs", "ms", "PyTorch", "Ratio"], [row for _, row in results]))
    ratios = [ratio for ratio, _ in results if ratio]
    print(
        f"\n{len(results)} cases, {len(results) - len(ratios)} failed. Geometric mean "
        f"{statistics.geometric_mean(ratios):.2f}, worst {max(ratios):.2f}, "
        f"{sum(ratio > 2 for ratio in ratios)} above 2."
    )


if __name__ == "__main__":
    main()
