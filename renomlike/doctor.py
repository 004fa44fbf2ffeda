"""Say what this machine has for a GPU, try it, and give the command that mends each problem."""

import argparse
import platform
import sys
from collections.abc import Iterator

import numpy as np

import renomlike as rm

from .cuda.machine import PIP, Library, Machine, Problem, dotted, survey


def facts(machine: Machine) -> Iterator[tuple[str, str]]:
    yield "Python", f"{platform.python_version()} on {platform.platform()}, {sys.executable}"
    for module in rm, np:
        yield module.__name__, f"{module.__version__}, {module.__path__[0]}"
    yield "Driver", f"runs CUDA up to {dotted(machine.driver)}" if machine.driver else "none"
    for number, card in enumerate(machine.cards):
        yield f"GPU {number}", f"{card.name}, compute capability {dotted(card.capability)}"
    for name, each in machine.libraries.items():
        if isinstance(each, Library):
            yield name, f"{dotted(each.version)} for CUDA {each.cuda}, {each.path}"
        else:
            yield name, "not loaded"
    yield "Packages", ", ".join(map(" ".join, machine.packages.items())) or "none for a GPU"


def try_convolution(on_gpu: bool) -> None:
    """Run a convolution and a matrix product both ways, and raise unless the numbers are right."""
    with rm.cuda.use_cuda(on_gpu):
        x = rm.Variable(np.ones((1, 2, 4, 4)))
        y = rm.Conv2d(8, filter=3, initializer=rm.Constant(1))(x)
        total = rm.sum(y.reshape(8, 4) @ np.ones((4, 2)))
        found = total.item(), float(rm.to_value(total.grad().get(x)).sum())
    if found != (1152, 1152):
        raise ArithmeticError(f"the value and the gradient sum to {found}, not to 1152")


def main() -> int:
    """Print the report. The exit status is 1 if something that is there does not work."""
    argparse.ArgumentParser("python -m renomlike.doctor", description=__doc__).parse_args()
    machine = survey(thorough=True)
    for name, text in facts(machine):
        print(f"{name:<12}{text}", flush=True)  # A broken library may yet end the process.
    problems = machine.problems()
    device = "CPU" if problems else "GPU"
    try:
        try_convolution(on_gpu=not problems)
    except Exception as error:
        remedy = f"{PIP} install --force-reinstall numpy" if problems else machine.reinstall()
        problems.append(Problem(f"a convolution on the {device} fails ({error!r})", remedy))
        failed = True
    else:
        print(f"{'Test':<12}a convolution on the {device} is right")
        failed = machine.has_gpu and bool(problems)
    for problem in problems + machine.hazards():
        print(f"\nProblem: {problem.cause}\n    Mend: {problem.remedy}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
