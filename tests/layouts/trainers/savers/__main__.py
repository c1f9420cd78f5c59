"""Saves checkpoints with the real trainers on two processes: `python -m` this FOLDER [JOB...].

Each job writes FOLDER/JOB, and FOLDER/JOB.pt with the weights as its own library consolidates them.
The libraries are imported once, before the processes fork.
"""

import datetime
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from tests.support.oracles import TRAINERS

os.environ.update(DS_ACCELERATOR="cpu", TORCHDYNAMO_DISABLE="1", GLOO_SOCKET_IFNAME="lo")
sys.path.append(str(TRAINERS))

from tests.layouts.trainers.savers import plain, stand_ins, zero

stand_ins.install()

from tests.layouts.trainers.savers import fsdp, starts, titan  # noqa: E402

JOBS = zero.JOBS | fsdp.JOBS | titan.JOBS | plain.JOBS | starts.JOBS


def run(rank, folder, names):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    patience = datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", f"file://{folder}/store", patience, world_size=2, rank=rank)
    for name in names:
        torch.manual_seed(0)
        consolidated = JOBS[name](folder / name)
        if rank == 0:
            torch.save(consolidated, folder / f"{name}.pt")
        dist.barrier()
    os._exit(0)  # DeepSpeed's engines would take seconds to shut down


if __name__ == "__main__":
    arguments = (Path(sys.argv[1]), sys.argv[2:] or list(JOBS))
    torch.multiprocessing.start_processes(run, arguments, 2, start_method="fork")
