"""Run `app.py` under the real `spaces` code on a machine with no GPU: only CUDA's own start-up is left out."""

import runpy

import torch

# `spaces` reads these on import, and a CPU build of torch lacks them.
built_for, torch.version.cuda = torch.version.cuda, "13.0"
if not hasattr(torch._C, "_cuda_init"):
    torch._C._cuda_init = lambda: None
    torch.cuda._is_in_bad_fork = bool

import spaces.zero.torch  # noqa: E402

torch.version.cuda = built_for


def start_without_cuda(uuid):
    torch.cuda.is_available = lambda: False
    torch.cuda.synchronize = lambda: None


spaces.zero.torch.init = start_without_cuda
runpy.run_path("app.py", run_name="__main__")
