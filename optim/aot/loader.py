"""Loading an AOTI package so that it can be captured in a graph, and leaves nothing on disk."""

from __future__ import annotations

import json
import shutil
import struct
import threading
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

_ELF64, _GNU_STACK, _EXECUTABLE = b"\x7fELF\x02\x01", 0x6474E551, 1
_NOTES = "extra/optim.json"
_loading = threading.Lock()


class LoadedPackage:
    """Call it with the package's flat list of tensors.

    torch unpacks a package into the temporary directory, and removes that copy only on an orderly exit, which a
    ZeroGPU worker never gets. GPU kernels are read from it when first launched, so it goes after the first call.
    """

    def __init__(self, path: Path) -> None:
        with zipfile.ZipFile(path) as archive:
            library = next(name for name in archive.namelist() if name.endswith(".so"))
            notes = [json.loads(archive.read(name)) for name in archive.namelist() if name.endswith(_NOTES)]
        self.notes: dict[str, Any] = notes[0] if notes else {}
        # This is what `aoti_load_package` wraps. The wrapper spends seconds importing Inductor and probing the C++
        # compiler, and then parses JSON on every call. Single-threaded, because the default runner polls CUDA events,
        # which is illegal during capture.
        single_threaded, runners, any_device = True, 1, -1
        with _loading:
            earlier = _unpacked_folders(library)
            self.loader = torch._C._aoti.AOTIModelPackageLoader(
                str(path), "model", single_threaded, runners, any_device
            )
            self.unpacked = _unpacked_folders(library) - earlier
        self.structure = pytree.treespec_loads(self.loader.get_call_spec()[1])

    def __call__(self, tensors: list[Tensor]) -> Any:
        outputs = self.loader.boxed_run(tensors)
        while self.unpacked:
            shutil.rmtree(self.unpacked.pop(), ignore_errors=True)
        return pytree.tree_unflatten(outputs, self.structure)


def annotate(path: Path, **notes: object) -> None:
    """Keep plain data in the package, for `LoadedPackage.notes`."""
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(f"{archive.namelist()[0].partition('/')[0]}/{_NOTES}", json.dumps(notes))


def forbid_executable_stack(path: Path) -> None:
    """Clear the request for one from the package's library, which glibc 2.41 would refuse to load.

    Nothing in it runs on the stack. The linker asks only because Inductor's assembly file does not say so, and
    Inductor takes no linker flags.
    """
    with zipfile.ZipFile(path) as archive:
        members = [(member, bytearray(archive.read(member))) for member in archive.infolist()]
    with zipfile.ZipFile(path, "w") as archive:
        for member, data in members:
            if member.filename.endswith(".so") and data.startswith(_ELF64):
                start, size, count = struct.unpack_from("<32xQ14xHH", data)  # the table of program headers
                for header in range(start, start + size * count, size):
                    kind, flags = struct.unpack_from("<II", data, header)
                    if kind == _GNU_STACK:
                        struct.pack_into("<I", data, header + 4, flags & ~_EXECUTABLE)
            archive.writestr(member.filename, data)


def _unpacked_folders(library: str) -> set[str]:
    """Where this process has mapped the archive's member `library` from. torch does not say where it unpacks."""
    maps = Path("/proc/self/maps")
    lines = maps.read_text(errors="replace").splitlines() if maps.exists() else []
    return {line.split(maxsplit=5)[5].removesuffix(f"/{library}") for line in lines if line.endswith(f"/{library}")}
