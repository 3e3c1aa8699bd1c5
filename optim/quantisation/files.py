"""`save` and `load`: an 8-bit model in a folder, at about half of its original's size."""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from optim.aot.compiler import CompiledBlock
from optim.clone import clone
from optim.quantisation.base import QuantisedLinear, as_linear
from optim.quantisation.w8a8 import W8A8Linear
from optim.quantisation.weight_only import FP8Linear, Int8Linear

FILE, FORMAT = "optim.safetensors", 1
"""`from_pretrained` does not look for this name, so it can never take the 8 bits for plain weights."""
KINDS: dict[str, Any] = {"fp8": FP8Linear, "int8": Int8Linear, "w8a8": W8A8Linear}
LIBRARIES = ("transformers", "diffusers")


def save(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Write what `fp8`, `int8` or `accelerate(..., keep_originals=False)` returned, with its config."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"save takes one model, such as a pipeline's transformer, and not a {type(model).__name__}.")
    model = clone(model, lambda _, part: part.block if isinstance(part, CompiledBlock) else None)
    linears = {
        name: {"kind": kind, "dtype": str(part.original_dtype), "stands_in": part.stands_in}
        for name, part in model.named_modules()
        for kind, made in KINDS.items()
        if type(part) is made
    }
    if not linears:
        raise ValueError("The model has no 8-bit linears. Use fp8, int8 or accelerate's keep_originals=False first.")
    if adapted := next((name for name, _ in model.named_modules() if name.endswith(".base_layer")), None):
        raise ValueError(f"{adapted} has an adapter. Merge it before converting the model, or unload it.")
    tensors, owners, aliases = {}, dict[Any, str](), {}
    for name, tensor in _tensors(model):  # tied weights are written once
        if (owner := owners.setdefault((tensor.data_ptr(), tensor.shape, tensor.stride()), name)) == name:
            tensors[name] = tensor.detach().to("cpu", copy=not tensor.is_cuda and tensor._base is not None).contiguous()
        else:
            aliases[name] = owner
    library, path = type(model).__module__.partition(".")[0], Path(folder)
    about = {"format": FORMAT, "library": library, "class": type(model).__name__, "linears": linears}
    path.mkdir(parents=True, exist_ok=True)
    configured: Any = model
    if library == "diffusers":
        configured.save_config(path)
    for name in ("config", "generation_config") if library == "transformers" else ():
        if (config := getattr(model, name, None)) is not None:
            config.save_pretrained(path)
    metadata = {"optim": json.dumps({**about, "aliases": aliases})}
    import_module("safetensors.torch").save_file(tensors, path / FILE, metadata)


def load(folder: str | os.PathLike[str], model: nn.Module | None = None, *, device: torch.device | str = "cpu") -> Any:
    """The model that `save` wrote. Its full-size weights are never made.

    A model of transformers or diffusers is built from its config. For any other, pass one to take the structure from.
    """
    path, safetensors = Path(folder), import_module("safetensors")
    if not (path / FILE).is_file():
        raise FileNotFoundError(f"{path} has no {FILE}, so it was not written by optim.save.")
    try:
        with safetensors.safe_open(path / FILE, "pt") as file:
            about, names = json.loads(file.metadata()["optim"]), file.keys()
            tensors = {name: file.get_tensor(name).to(device) for name in names}
    except (safetensors.SafetensorError, TypeError, KeyError) as error:
        raise ValueError(f"{path / FILE} is damaged, or was not written by optim.save ({error}).") from error
    if about["format"] != FORMAT:
        raise ValueError(f"{path / FILE} is in format {about['format']}, and this version reads {FORMAT}.")
    tensors |= {name: tensors[owner] for name, owner in about["aliases"].items()}

    def convert(name: str, part: nn.Module) -> QuantisedLinear | None:
        if (saved := about["linears"].get(name)) is None or (linear := as_linear(part)) is None:
            return None
        dtype = getattr(torch, saved["dtype"].removeprefix("torch."))
        empty = nn.Linear(linear.in_features, linear.out_features, linear.bias is not None, "meta", dtype)
        made = KINDS[saved["kind"]](empty)
        if f"{name}.columns" in tensors:
            made.columns = torch.empty(linear.in_features, device="meta")
        return made.stand_in_for(part) if saved["stands_in"] else made

    loaded = clone(_skeleton(path, about) if model is None else model, convert)
    wanted, found = ({name: tensor.shape for name, tensor in each} for each in (_tensors(loaded), tensors.items()))
    if odd := sorted(name for name, _ in wanted.items() ^ found.items()):
        raise ValueError(f"{path / FILE} does not fit this {type(loaded).__name__}: they differ at {odd[0]}.")
    parameters: dict[Tensor, nn.Parameter] = {}
    for name, tensor in tensors.items():
        owner, _, key = name.rpartition(".")
        part = loaded.get_submodule(owner)
        if key in part._parameters:
            part._parameters[key] = parameters.setdefault(tensor, nn.Parameter(tensor, False))
        else:
            part._buffers[key] = tensor
    return loaded.eval()


def _tensors(model: nn.Module) -> list[tuple[str, Tensor]]:
    """With the buffers that a state dict leaves out, whose type depends on how the model was loaded."""
    return [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]


def _skeleton(path: Path, about: dict[str, Any]) -> nn.Module:
    library: Any = import_module(about["library"]) if about["library"] in LIBRARIES else None
    kind: Any = getattr(library, about["class"], None)
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise ValueError(f"{about['class']} is not a model of {' or '.join(LIBRARIES)}, so pass one as `model`.")
    stock: Any = kind
    with _without_weights():
        if about["library"] == "diffusers":
            return stock.from_config(stock.load_config(path))
        model = stock(stock.config_class.from_pretrained(path))
    if (path / "generation_config.json").is_file():
        model.generation_config = library.GenerationConfig.from_pretrained(path)
    return model


@contextmanager
def _without_weights() -> Iterator[None]:
    """Only parameters go to the meta device. A model may compute tables that it holds in no buffer."""
    thread = threading.get_ident()

    def emptied(module: nn.Module, name: str, weight: nn.Parameter) -> Any:
        mine = threading.get_ident() == thread and not weight.is_meta
        return nn.Parameter(weight.to("meta"), weight.requires_grad) if mine else None

    with nn.modules.module.register_module_parameter_registration_hook(emptied):
        yield
