"""Reading a checkpoint strictly."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from optim.clone import M, clone
from zerostream.core.errors import CheckpointError, ZerostreamError
from zerostream.weights.upload import upload

Layout = dict[str, dict[str, tuple[int, ...]]]
"""For each of a module's tensors, the names and shapes of the checkpoint tensors that are concatenated into it."""

Reader = Callable[[str, tuple[int, ...]], Tensor]


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}.") from error
    except ValueError as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} does not hold a JSON object.")
    return content


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """A field of this config that is missing, of the wrong type or not supported becomes one line that says so."""
    try:
        yield
    except ZerostreamError:
        raise
    except KeyError as error:
        raise CheckpointError(f"{path} lacks the field {error}.") from error
    except Exception as error:  # transformers' validators raise nothing narrower
        raise CheckpointError(f"{path} cannot be used: {' '.join(str(error).split())[:300]}") from error


class Weights:
    """The tensors of `model.safetensors` in a folder, or of the shards that its index lists."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        index = folder / "model.safetensors.index.json"
        # As in transformers, a single file wins over the index that an earlier, sharded save left behind.
        sharded = index.exists() and not (folder / "model.safetensors").exists()
        names = set(read_json(index).get("weight_map", {}).values()) if sharded else {"model.safetensors"}
        files = [_open(folder / name) for name in sorted(names)]
        self._holders = {key: file for file in files for key in file.keys()}  # noqa: SIM118
        self.seeded = any((file.metadata() or {}).get("weights") == "seeded" for file in files)

    def fill(self, module: M, layout: Layout, unused: str = "") -> M:
        """Load `module`. Every tensor must be in `layout`, with that shape, or match the pattern `unused`."""
        check_names([layout], self._holders.keys(), f"The checkpoint in {self.folder}", unused)
        return fill(module, layout, self._read)

    def differ(self, first: str, second: str) -> bool:
        """Whether both tensors are there, with different values."""
        held = [self._holders[name].get_tensor(name) for name in (first, second) if name in self._holders]
        return len(held) == 2 and not torch.equal(*held)

    def _read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return checked_tensor(self._holders[name].get_tensor(name), shape, f"{name} in {self.folder}")


def check_names(layouts: Sequence[Layout], held: Set[str], what: str, unused: str | None = None) -> None:
    """The tensors `held` must be those of `layouts`, apart from any that match the pattern `unused`."""
    wanted = {name for layout in layouts for sources in layout.values() for name in sources}
    extra = {name for name in held - wanted if unused is None or not re.fullmatch(unused, name)}
    for problem, names in (("lacks", wanted - held), ("has the unexpected", extra)):
        if names:
            others = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise CheckpointError(f"{what} {problem} tensor {min(names)}{others}.")


def checked_tensor(tensor: Tensor, shape: tuple[int, ...], what: str) -> Tensor:
    if tensor.shape != shape:
        raise CheckpointError(f"{what} has shape {list(tensor.shape)}, not {list(shape)}.")
    if not tensor.is_floating_point() or tensor.element_size() < 2:
        raise CheckpointError(f"{what} is {tensor.dtype}: quantised weights are not supported.")
    return tensor


def _open(path: Path) -> Any:
    if not path.is_file():
        raise CheckpointError(f"The weight file {path} is missing.")
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} is truncated or corrupt ({error}). Download it again.") from error


def fill(module: M, layout: Layout, read: Reader) -> M:
    """Give a module that was built on the meta device its tensors."""
    tensors = {}
    for name, sources in layout.items():
        parts = [read(source, shape) for source, shape in sources.items()]
        tensors[name] = parts[0] if len(parts) == 1 else torch.cat(parts)
    module.load_state_dict(tensors, assign=True)
    return module.requires_grad_(False).eval()


def renamed(module: nn.Module, rename: Callable[[str], str]) -> Layout:
    """The layout of a module whose tensors each come from one checkpoint tensor."""
    return {name: {rename(name): tuple(tensor.shape)} for name, tensor in module.state_dict().items()}


def nested(layout: Layout, attribute: str, prefix: str) -> Layout:
    """The layout of a child module, as its parent sees it."""
    return {
        f"{attribute}.{name}": {f"{prefix}.{source}": shape for source, shape in sources.items()}
        for name, sources in layout.items()
    }


def placed(module: M, device: torch.device, dtype: torch.dtype) -> M:
    """A copy on `device`. The original stays on the host, where a forked worker or another precision can use it.

    Tensors that the module lists in `stays_on_host` are shared with the original as they are.
    """
    copy, tensors = clone(module), module.state_dict()
    staying = {name: tensors.pop(name) for name in getattr(module, "stays_on_host", ())}
    moved = upload(tensors, device)
    for name in moved:  # one at a time, so that two whole copies never exist
        moved[name] = moved[name].to(dtype)
    copy.load_state_dict({**moved, **staying}, assign=True)
    return copy
