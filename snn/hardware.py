"""The machine: a process's place in a cluster, its device, precision and memory, and a record of what it ran on."""

import ctypes
import importlib.metadata
import json
import logging
import mmap
import os
import platform
import re
import subprocess
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from snn.errors import InputError
from snn.private import cpu_has_bfloat16

_log = logging.getLogger(__name__)

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Placement:
    """This process's place among those that torchrun, srun or submitit started together."""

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
    nodes = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST", "127.0.0.1")
    host = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]  # gpu07 of gpu[07-09,12],big1
    address = _address(host, f"{env.get('SLURM_JOB_ID')}.{env.get('SLURM_STEP_ID')}")
    return Placement(int(env.get("SLURM_PROCID", 0)), count, int(env.get("SLURM_LOCALID", 0)), address)


def _address(host: str, job: str) -> tuple[str, int]:
    """The port follows from the job, so that two on one machine seldom clash. It lies under Linux's ephemeral ones."""
    port = os.environ.get("MASTER_PORT") or 15000 + zlib.crc32(job.encode()) % 15000
    return os.environ.get("MASTER_ADDR", host), int(port)


def reading_threads() -> int:
    """How many decode files. torchrun gives PyTorch one thread in each process, so there the cores are shared out."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    sharing = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(torch.get_num_threads(), cores // sharing if sharing > 1 else 1)


def choose_device(name: str) -> torch.device:
    """``auto`` is CUDA where there is one. A device that was named and is missing is refused."""
    try:
        device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name)
    except RuntimeError:
        raise InputError(f"device={name} is not a device: give auto, cpu, cuda or cuda:N.") from None
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type == "mps":
        raise InputError(f"device={name} is not supported: scoring needs float64, which it lacks. Give device=cpu.")
    if device.index is not None and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
        raise InputError(
            f"device={name} would put all of torchrun's processes on one device. Give device={device.type}, "
            "and choose the cards with CUDA_VISIBLE_DEVICES."
        )
    module = getattr(torch, device.type, None)
    count = module.device_count() if module is not None and module.is_available() else 0
    place = placement()
    # A scheduler may show each task only its own card.
    own = place.local_rank % max(1, count) if place.address else int(os.environ.get("LOCAL_RANK", 0))
    index = own if device.index is None else device.index
    if index >= count:
        raise InputError(
            f"device={name} needs {device.type}:{index}, but PyTorch {torch.__version__} finds {count} "
            f"{device.type.upper()} devices here. Check the driver and the PyTorch build, or give device=cpu."
        )
    if device.type == "cuda":
        _check_build(index)
    return torch.device(device.type, index)


def _check_build(index: int) -> None:
    """Machine code (sm) serves the later cards of its generation, and PTX (compute) all later ones. ROCm lists none."""
    built = [(kind, int(n)) for kind, n in re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))]
    major, minor = torch.cuda.get_device_capability(index)
    older = [(kind, n) for kind, n in built if n <= 10 * major + minor]
    if built and not any(kind == "compute" or n // 10 == major for kind, n in older):
        build = "for a newer CUDA" if older else "for CUDA 12.6 (cu126), which serves 5.0 and up"
        raise InputError(
            f"PyTorch {torch.__version__} has no kernels for cuda:{index}, a {torch.cuda.get_device_name(index)} of "
            f"compute capability {major}.{minor}. Install its build {build}, or give device=cpu or another card."
        )


def choose_precision(name: str, device: torch.device) -> str:
    """``auto`` is bf16 only where the hardware has instructions for it: emulated, it is slower than fp32."""
    if name != "auto":
        return name
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "fp32"
    fast = device.type == "cpu" and torch.backends.mkldnn.is_available() and cpu_has_bfloat16()
    return "bf16" if fast else "fp32"


def precision_again(setup: Mapping[str, Any], name: str, device: torch.device) -> str:
    """The precision in a checkpoint's ``setup``, unless the device is of another kind, or a GPU too old for it."""
    fresh = choose_precision(name, device)
    same = setup.get("device") == device.type and (device.type == "cpu" or fresh == "bf16")
    precision = setup["precision"] if same else fresh
    if advice := precision_advice(name, device):
        _log.log(logging.WARNING if name == "bf16" else logging.INFO, advice)
    return precision


def precision_advice(name: str, device: torch.device) -> str | None:
    """For a card without bf16, such as a T4. ``auto`` never takes fp16 there, since that can overflow."""
    if device.type != "cuda" or (capability := torch.cuda.get_device_capability(device)) >= (8, 0):
        return None
    card, tensor_cores = torch.cuda.get_device_name(device), capability >= (7, 0)
    if name == "bf16":
        cure = "fp16" if tensor_cores else "fp32"
        return f"{card} has no instructions for bf16, so precision=bf16 is emulated and slow. Give precision={cure}."
    if name == "auto" and tensor_cores:
        return f"{card} has no bf16, so precision=auto is fp32. Try precision=fp16, which uses its tensor cores."
    return None


def autocast(device: torch.device, precision: str) -> torch.autocast:
    return torch.autocast(device.type, _DTYPES.get(precision), enabled=precision in _DTYPES)


@contextmanager
def algorithms(device: torch.device, deterministic: bool) -> Iterator[None]:
    """Hold PyTorch to reproducible algorithms, if asked. cuDNN's search for its fastest starts switched off."""
    before = torch.get_deterministic_debug_mode(), torch.backends.cudnn.benchmark
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS reads it once, at its first use.
        torch.set_deterministic_debug_mode("error")
    torch.backends.cudnn.benchmark = False
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before[0])
        torch.backends.cudnn.benchmark = before[1]


def environment(device: torch.device, processes: int) -> dict[str, Any]:
    """All that must stay the same for a run to repeat bit for bit."""
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for package in ("snn", "llvmlite", "triton"):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    hardware = {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "cpu": _processor(),
        "threads": torch.get_num_threads(),
        "processes": processes,
    }
    return {"versions": versions, "hardware": hardware, "git_commit": _own_commit()}


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def git_commit(folder: Path, *, mark_changes: bool = False) -> str | None:
    """That of the repository which holds ``folder``. Looking for changes rewrites its index."""
    command = ["git", "-C", str(folder), "describe", "--always", "--abbrev=40", "--exclude=*"]
    command += ["--dirty"] if mark_changes else []
    try:
        return subprocess.run(command, capture_output=True, errors="replace", check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def _own_commit() -> str | None:
    """The commit of snn's own code: a clone's, or the one that pip installed."""
    root = Path(__file__).parents[1]
    if (root / ".git").exists():
        return git_commit(root, mark_changes=True)
    try:
        origin = importlib.metadata.distribution("snn").read_text("direct_url.json")
    except (OSError, importlib.metadata.PackageNotFoundError):
        return None
    return json.loads(origin or "{}").get("vcs_info", {}).get("commit_id")


_HUGE_PAGE = 1 << 21
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)  # Only Linux has it.
_LIBC = None if _ADVICE is None else ctypes.CDLL(None)


def allocate(like: Tensor, shape: Sequence[int]) -> Tensor:
    return on_huge_pages(like.new_empty(shape))


def on_huge_pages(tensor: Tensor) -> Tensor:
    """For a new one: faulting in small pages takes longer than the kernel that fills them."""
    if tensor.nbytes >= 2 * _HUGE_PAGE and _LIBC is not None and tensor.is_cpu:
        skipped = -tensor.data_ptr() % _HUGE_PAGE
        size = (tensor.nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE
        _LIBC.madvise(ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(size), _ADVICE)
    return tensor
