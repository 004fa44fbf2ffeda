"""What this machine has for a GPU, what is wrong with it, and the commands that mend that."""

import contextlib
import ctypes
import importlib.metadata
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from . import runtime
from .runtime import cupy

Version = tuple[int, ...]

# The pip on the path may be another environment's, as it is after `make demo`.
PIP = (f'"{sys.executable}"' if " " in sys.executable else sys.executable) + " -m pip"
_OLDEST_CARD = 6, 0
_OLDEST_CARD_OF_NEW_LIBRARIES = 7, 5  # Those of CUDA 13, and cuDNN from 9.11.
_OLD_CUDNN = '"nvidia-cudnn-cu12<9.11"'
_DRIVERS = {12: 525, 13: 580}
_NO_GPU = 34, 100  # CUDA_ERROR_STUB_LIBRARY and CUDA_ERROR_NO_DEVICE
_CAPABILITY = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR
# The wheels in one row own the same files, or the loader may take either.
_RIVALS = (
    {12: "cupy-cuda12x", 13: "cupy-cuda13x"},
    {12: "nvidia-cudnn-cu12", 13: "nvidia-cudnn-cu13"},
    {12: "nvidia-cublas-cu12", 13: "nvidia-cublas"},
    {12: "nvidia-cuda-nvrtc-cu12", 13: "nvidia-cuda-nvrtc"},
    {12: "nvidia-nccl-cu12", 13: "nvidia-nccl-cu13"},
)
_PACKAGES = "cuda-pathfinder", "torch", *(name for row in _RIVALS for name in row.values())


class Card(NamedTuple):
    name: str
    capability: Version


class Library(NamedTuple):
    """One that has been loaded. ``cuda`` is the major version of CUDA that it was built for."""

    version: Version
    cuda: int
    path: str


class Problem(NamedTuple):
    cause: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.cause}. To mend it: {self.remedy}"


@dataclass
class Machine:
    """The facts that `survey` finds.

    Attributes:
        driver: The newest CUDA that the driver runs, if there is a driver.
        driver_error: Why a driver that is there does not start.
        cards: The GPUs that the driver lists.
        usable: How many of them CuPy finds.
        libraries: By name, each library, or why it does not load.
        packages: The versions of the installed packages that matter.
        folder: Where this library runs from, if that is a checkout which pip does not know.
    """

    driver: Version | None = None
    driver_error: str | None = None
    cards: list[Card] = field(default_factory=list)
    usable: int = 0
    libraries: dict[str, Library | str] = field(default_factory=dict)
    packages: dict[str, str] = field(default_factory=dict)
    folder: Path | None = None

    @property
    def has_gpu(self) -> bool:
        """Whether there is one, usable or not."""
        return bool(self.cards or self.usable or self.driver_error)

    @property
    def _is_old(self) -> bool:
        return bool(self.cards) and self.cards[0].capability < _OLDEST_CARD_OF_NEW_LIBRARIES

    def best_cuda(self) -> int:
        """The CUDA whose wheels suit the driver, the card and, if it is there, PyTorch."""
        if self._is_old or (self.driver and self.driver < (13,)):
            return 12
        only_12 = self.packages.keys() & set(_RIVALS[1].values()) == {_RIVALS[1][12]}
        return 12 if only_12 else 13

    def _install(self) -> str:
        command = f"{PIP} install " + (f'-e "{self.folder}' if self.folder else '"renomlike')
        if not self.has_gpu:
            return f'{command}[cuda13]", or else {command}[cuda12]"'
        cuda, torch = self.best_cuda(), self.packages.get("torch")
        if self._is_old:
            return f'{command}[cuda{cuda}]" {_OLD_CUDNN}'
        # Naming PyTorch makes pip keep the versions that it pins.
        suits = torch and _RIVALS[1][cuda] in self.packages
        return f'{command}[cuda{cuda}]"' + f" torch=={torch}" * bool(suits)

    def reinstall(self) -> str:
        """Both rivals must go, since removing one takes files of the other."""
        names = [name for row in _RIVALS for name in row.values() if name in self.packages]
        return f"{PIP} uninstall -y {' '.join(names)}; " * bool(names) + self._install()

    def problems(self) -> list[Problem]:
        """All that keeps the GPU from being used."""
        return [*self._hardware_problems(), *self._library_problems()]

    def _hardware_problems(self) -> Iterator[Problem]:
        newer = f"install NVIDIA's driver {_DRIVERS[12]} or later"
        if self.driver_error:
            cause = f"the NVIDIA driver does not start ({self.driver_error})"
            yield Problem(cause, "reboot if it was just updated, and see what nvidia-smi says")
        elif not self.has_gpu and self.driver is None:
            yield Problem("there is no NVIDIA driver", f"if there is an NVIDIA card, {newer}")
        elif not self.has_gpu:
            yield Problem("the NVIDIA driver offers no GPU", "unset CUDA_VISIBLE_DEVICES")
        elif self.driver and self.driver < (12,):
            yield Problem(f"the driver runs only CUDA {dotted(self.driver)}", newer)
        if self.cards and self.cards[0].capability < _OLDEST_CARD:
            cause = f"{_describe(self.cards[0])}, and the least is {dotted(_OLDEST_CARD)}"
            yield Problem(cause, "choose another card with CUDA_VISIBLE_DEVICES, or use the CPU")

    def _library_problems(self) -> Iterator[Problem]:
        failed = {name: each for name, each in self.libraries.items() if isinstance(each, str)}
        loaded = {name: each for name, each in self.libraries.items() if isinstance(each, Library)}
        pathfinder = self.packages.get("cuda-pathfinder")
        if "CuPy" in failed:
            yield Problem(f"CuPy cannot be imported ({failed['CuPy']})", self.reinstall())
        elif failed and pathfinder and _parse(pathfinder) < (1, 7):
            cause = f"cuda-pathfinder {pathfinder} cannot find {' or '.join(failed)}"
            yield Problem(cause, f'{PIP} install "cuda-pathfinder>=1.7"')
        else:
            for name, error in failed.items():
                yield Problem(f"{name} cannot be loaded ({error})", self.reinstall())
        versions, cudnn = {each.cuda for each in loaded.values()}, loaded.get("cuDNN")
        if len(versions) > 1:
            parts = (f"{name} for CUDA {each.cuda} ({each.path})" for name, each in loaded.items())
            yield Problem(f"CUDA versions are mixed: {', '.join(parts)}", self.reinstall())
        elif versions and self.driver and (12,) <= self.driver < (cuda := max(versions),):
            cause = f"the libraries need CUDA {cuda}, but the driver runs {dotted(self.driver)}"
            yield Problem(cause, self.reinstall())
        elif self._is_old and versions == {13}:
            yield Problem(f"{_describe(self.cards[0])}, too old for CUDA 13", self.reinstall())
        elif self._is_old and cudnn and cudnn.version >= (9, 11):
            cause = f"{_describe(self.cards[0])}, too old for cuDNN {dotted(cudnn.version)}"
            yield Problem(cause, f"{PIP} install {_OLD_CUDNN}")
        elif cudnn and cudnn.version[0] != 9:
            yield Problem(f"{cudnn.path} is cuDNN {dotted(cudnn.version)}, not 9", self._install())
        elif self.cards and not self.usable and not failed:
            yield Problem("CuPy finds no GPU, though the driver does", self.reinstall())

    def hazards(self) -> list[Problem]:
        """What may work today by luck: two wheels in one place."""
        both = [row.values() for row in _RIVALS[:2] if self.packages.keys() >= set(row.values())]
        cause = "{} and {} are both installed, and own the same files"
        return [Problem(cause.format(*names), self.reinstall()) for names in both]


def dotted(version: Version) -> str:
    return ".".join(map(str, version))


def _parse(version: str) -> Version:
    return tuple(int(part) for part in version.split(".") if part.isdigit())


def _describe(card: Card) -> str:
    return f"the {card.name} has compute capability {dotted(card.capability)}"


def _ask_driver(machine: Machine) -> None:
    """Through the driver's own library, which is there even if none of our extras is."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return

    def number(function: str, *arguments: int) -> int:
        result = ctypes.c_int()
        getattr(driver, function)(ctypes.byref(result), *arguments)
        return result.value

    version, status = number("cuDriverGetVersion"), driver.cuInit(0)
    machine.driver = version // 1000, version % 1000 // 10
    if status and status not in _NO_GPU:
        text = ctypes.c_char_p()
        driver.cuGetErrorString(status, ctypes.byref(text))
        machine.driver_error = (text.value or b"error %d" % status).decode()
    for index in range(0 if status else number("cuDeviceGetCount")):
        device, name = number("cuDeviceGet", index), ctypes.create_string_buffer(256)
        driver.cuDeviceGetName(name, len(name), device)
        capability = tuple(number("cuDeviceGetAttribute", part, device) for part in _CAPABILITY)
        machine.cards.append(Card(name.value.decode(), capability))


def _cupy() -> Library:
    built = cupy.cuda.driver.get_build_version()
    module = sys.modules["cupy"]
    return Library(_parse(module.__version__), built // 1000, module.__path__[0])


def _nvrtc() -> Library:
    library, major, minor = runtime.load_library("nvrtc"), ctypes.c_int(), ctypes.c_int()
    library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return Library((major.value, minor.value), major.value, library._name)


def _numbered(name: str) -> Library:
    library = runtime.load_library(name)
    version, cuda = (getattr(library, f"{name}Get{part}Version")() for part in ("", "Cudart"))
    major = 10_000 if version >= 10_000 else 1000  # cuDNN 8 counted in thousands.
    parts = version // major, version % major // 100, version % 100
    return Library(parts, cuda // 1000, library._name)


_LOADERS = {
    "CuPy": _cupy,
    "NVRTC": _nvrtc,
    "cuBLASLt": lambda: _numbered("cublasLt"),
    "cuDNN": lambda: _numbered("cudnn"),
}


def survey(thorough: bool = False) -> Machine:
    """Look at this machine. Unless ``thorough``, the large libraries load only beside a GPU."""
    machine = Machine()
    _ask_driver(machine)
    for name, load in _LOADERS.items():
        try:
            machine.libraries[name] = load()
        except Exception as error:  # A broken install can fail in any way.
            machine.libraries[name] = " ".join(str(error.__cause__ or error).split())[:300]
            if name == "CuPy":
                break
        if name == "CuPy":
            with contextlib.suppress(RuntimeError):
                machine.usable = cupy.cuda.runtime.getDeviceCount()
        if not (thorough or machine.has_gpu):
            break
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            machine.packages[name] = importlib.metadata.version(name)
    if not any(importlib.metadata.distributions(name="renomlike")):
        machine.folder = Path(__file__).parents[2]
    return machine
