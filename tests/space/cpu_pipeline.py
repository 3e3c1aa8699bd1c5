"""Imported ahead of a Space that puts a pipeline on "cuda". In its workers that is the CPU, and the pipeline is small.

Each call of the pipeline adds its tally to the file `tallies`.
"""

import json
import mmap

import spaces.zero.torch
import torch

import optim
from tests.optim.accelerator import pipes

without_cuda, stock_call = spaces.zero.torch.init, pipes.diffusers.FluxPipeline.__call__


def pinned(tensor):
    """`spaces` reads the weights back with O_DIRECT, which needs the alignment that pinned memory has."""
    if tensor.dtype != torch.uint8 or tensor.ndim != 1 or not len(tensor):
        return tensor
    return torch.frombuffer(mmap.mmap(-1, len(tensor), flags=mmap.MAP_PRIVATE), dtype=torch.uint8).copy_(tensor)


def on_cpu(make):
    return lambda *args, **kwargs: make(
        *args, **kwargs | {"device": "cpu"} if kwargs.get("device") == "cuda" else kwargs
    )


def start_worker(uuid):
    without_cuda(uuid)
    torch.Tensor.cuda, torch.Tensor.pin_memory = lambda tensor, *args, **kwargs: tensor.clone(), pinned
    torch.tensor, torch.empty = on_cpu(torch.tensor), on_cpu(torch.empty)


def small_flux(name, dtype):
    pipe = pipes.pipeline("flux")
    pipe.transformer = pipes.denoiser("flux", num_single_layers=0)  # one compile fewer
    return pipe.to(dtype)


def tallied_call(pipe, *args, **kwargs):
    with optim.Tally().active() as tally:
        result = stock_call(pipe, *args, **kwargs)
    with open("tallies", "a") as file:
        paid = [cost.kind for cost in tally.paid]
        print(json.dumps({"paid": paid, "counts": tally.counts, "skipped": tally.skipped}), file=file)
    return result


spaces.zero.torch.init = start_worker
pipes.diffusers.DiffusionPipeline.from_pretrained = small_flux
pipes.diffusers.FluxPipeline.__call__ = tallied_call
