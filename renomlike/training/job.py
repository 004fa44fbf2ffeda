"""The processes that ``mpiexec`` started, and ending them all when one fails."""

import atexit
import functools
import importlib
import os
import platform
import sys
import threading
import time
from typing import Any

from ..base.types import Array
from ..cuda import runtime, switch
from ..cuda.runtime import nccl

_SIZE_VARIABLES = "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE"
_LAUNCH_VARIABLES = *_SIZE_VARIABLES, "PMI_RANK", "PMIX_RANK"
_PIECE = 1 << 30  # Elements in one message. Before version 4, MPI counts them in 32 bits.
_FAILURE, _END = "a failure", "the end of the program"
_PATIENCE = 120  # Seconds that a rank that has failed waits for the others.
_LAST_WORDS = 0.2  # Seconds for mpiexec to pass on the traceback before it kills everything.


def _started_by_srun() -> int:
    """How many tasks. A batch script is task 0 and has SLURM_NTASKS too, but it runs alone."""
    tasks = os.environ.get("SLURM_NTASKS", 1) if int(os.environ.get("SLURM_PROCID", 0)) else 1
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", tasks))


def _pieces(flat: Array) -> list[Array]:
    return [flat[start : start + _PIECE] for start in range(0, flat.size, _PIECE)]


class OtherRankFailed(RuntimeError):
    """Another rank has called `Job.give_up`."""


class Job:
    """This process among the others. Without a launcher it is alone, and MPI is not loaded."""

    def __init__(self) -> None:
        self.rank, self.size, self.local_rank = 0, 1, 0
        self._world: Any = None
        self._nccl: nccl.Communicator | None = None
        self._out_of_step = False
        if "mpi4py.MPI" in sys.modules or os.environ.keys() & _LAUNCH_VARIABLES:
            self._join()
        if self.size == 1 and (tasks := _started_by_srun()) > 1:
            raise RuntimeError(
                f"DataParallel: srun started {tasks} tasks, but MPI sees only this one, so each "
                "would train alone; use srun --mpi=pmix or --mpi=pmi2, whichever your MPI library "
                "speaks, or mpiexec"
            )

    def _join(self) -> None:
        try:
            self._mpi = importlib.import_module("mpi4py.MPI")
        except (ImportError, RuntimeError) as error:
            raise ImportError(
                f"DataParallel: mpi4py cannot be loaded ({error}); install an MPI library and "
                '"renomlike[mpi]", for example: pip install mpich "renomlike[mpi]"'
            ) from error
        world = self._mpi.COMM_WORLD.Dup()  # Keeps our messages apart from the user's.
        self.rank, self.size = world.rank, world.size
        launched = max(int(os.environ.get(name, 1)) for name in _SIZE_VARIABLES)
        if launched > 1 and self.size == 1:
            raise RuntimeError(
                f"DataParallel: mpiexec started {launched} processes, but MPI sees only this one; "
                "use the mpiexec of the MPI library that mpi4py loads"
            )
        self._world = world
        self.local_rank = world.Split_type(self._mpi.COMM_TYPE_SHARED, key=self.rank).rank
        if self.size > 1:
            self._report, sys.excepthook = sys.excepthook, self._fail
            atexit.register(self._leave)

    def _fail(self, *error: Any) -> None:
        try:
            print(f"Rank {self.rank} of {self.size} failed, which ends the job:", file=sys.stderr)
            self._report(*error)
        finally:
            self._abort()

    def _abort(self) -> None:
        try:
            sys.stdout.flush()
            sys.stderr.flush()
            time.sleep(_LAST_WORDS)
        finally:
            self._mpi.COMM_WORLD.Abort(1)

    def _leave(self) -> None:
        """A rank that exits early answers the others' next `meet`, so that they do not hang."""
        if self._mpi.Is_finalized():
            return
        if self._out_of_step:
            self._abort()
        self._world.allgather((_END, None))

    def meet(self, place: str, value: object = None) -> list[Any]:
        """Every rank's value. It checks that they are in step, so it precedes all other traffic."""
        runtime.refuse_in_capture("talks to the other ranks")
        if self._world is None:
            return [value]
        places, values = zip(*self._world.allgather((place, value)), strict=True)
        if _FAILURE in places:
            rank = places.index(_FAILURE)
            raise OtherRankFailed(f"DataParallel: rank {rank} failed with {values[rank]}")
        for rank, other in enumerate(places):
            if other != place:
                self._out_of_step = True
                raise RuntimeError(
                    f"DataParallel: rank {self.rank} is at {place} but rank {rank} is at {other}; "
                    "all ranks must make the same calls in the same order"
                )
        return list(values)

    def give_up(self, error: BaseException) -> bool:
        """Make the others' next `meet` raise. True if all are then in step, and can still save."""
        if isinstance(error, OtherRankFailed) or self._out_of_step:
            return not self._out_of_step
        # They may be inside an exchange that this rank has left, and never come.
        watchdog = threading.Timer(_PATIENCE, self._fail, (type(error), error, error.__traceback__))
        watchdog.start()
        try:
            answers = self._world.allgather((_FAILURE, repr(error)))
        finally:
            watchdog.cancel()
        self._out_of_step = any(place == _END for place, _ in answers)
        return not self._out_of_step

    def broadcast(self, array: Array) -> None:
        """Overwrite a dense host array with rank 0's."""
        if self._world is not None:
            for piece in _pieces(array.reshape(-1).view("u1")):
                self._world.Bcast(piece)

    def sum(self, array: Array) -> None:
        """Replace a dense array, on either device, by the sum of every rank's."""
        if runtime.on_device(array):
            self._nccl = self._nccl or self._connect()
            self._nccl.sum(array)
        elif self._world is not None:
            for piece in _pieces(array.reshape(-1)):
                self._world.Allreduce(self._mpi.IN_PLACE, piece)

    def own_gpu(self) -> int | None:
        """The GPU that this rank must move to, if any."""
        if self.size == 1 or not switch.has_cuda():
            return None
        device = self.local_rank % switch.cuGetDeviceCount()
        return None if device == switch.cuGetDevice() else device

    def _connect(self) -> nccl.Communicator:
        gpu = platform.node(), nccl.device_address()
        gpus, ids = zip(*self.meet("NCCL's start", (gpu, self.rank or nccl.new_id())), strict=True)
        if len(set(gpus)) < self.size:
            raise ValueError(
                f"DataParallel: {self.size} ranks have only {len(set(gpus))} GPUs between them; "
                "start one rank per GPU, or train on the CPU"
            )
        return nccl.Communicator(self.size, ids[0], self.rank)


current_job = functools.cache(Job)
