"""This process's place among those that torchrun, srun or submitit started together."""

import os
import re
import zlib
from dataclasses import dataclass


@dataclass(frozen=True)
class Placement:
    rank: int = 0
    count: int = 1
    local_rank: int = 0
    """Among the processes of this machine."""
    address: tuple[str, int] | None = None
    """Where a scheduler's tasks meet. torchrun arranges that by itself."""


def placement() -> Placement:
    env = os.environ
    if "WORLD_SIZE" in env:
        return Placement(int(env.get("RANK", 0)), int(env["WORLD_SIZE"]), int(env.get("LOCAL_RANK", 0)))
    if "SUBMITIT_LOCAL_GLOBALID" in env:
        rank, count = int(env["SUBMITIT_LOCAL_GLOBALID"]), int(env["SUBMITIT_LOCAL_NTASKS"])
        return Placement(rank, count, rank, _address("127.0.0.1", env["SUBMITIT_LOCAL_JOB_ID"]))
    # A batch script and an interactive shell see the job's number of tasks too, but are one process.
    if {"SLURM_STEP_ID", "SLURM_STEP_NUM_TASKS"}.isdisjoint(env) or "SLURM_PTY_PORT" in env:
        return Placement()
    count = int(env.get("SLURM_STEP_NUM_TASKS") or env.get("SLURM_NTASKS", "1"))
    host = _first_host(env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST", "127.0.0.1"))
    address = _address(host, f"{env.get('SLURM_JOB_ID')}.{env.get('SLURM_STEP_ID')}")
    return Placement(int(env.get("SLURM_PROCID", 0)), count, int(env.get("SLURM_LOCALID", 0)), address)


def _address(host: str, job: str) -> tuple[str, int]:
    """The port follows from the job, so that two on one machine seldom clash. It lies under Linux's ephemeral ones."""
    port = os.environ.get("MASTER_PORT") or 15000 + zlib.crc32(job.encode()) % 15000
    return os.environ.get("MASTER_ADDR", host), int(port)


def _first_host(nodes: str) -> str:
    """``gpu07`` of ``gpu[07-09,12],big1``."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]
