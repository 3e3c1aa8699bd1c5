"""Write a tiny checkpoint in the published layout. The tests and the official package both read the result."""

import json

import torch
from safetensors.torch import save_file
from tokenizers.pre_tokenizers import ByteLevel

from zerostream import seeded


def write_checkpoint(folder, layout, metadata=None):
    """`layout` maps each file to its JSON content or, for weights, to each tensor's shape."""
    for name, content in layout.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".json":
            path.write_text(json.dumps(content))
        else:
            dtype = torch.float32 if path.parent != folder else torch.bfloat16
            tensors = {key: seeded.tensor(key, tuple(shape), dtype) for key, shape in content.items()}
            save_file(tensors, path, metadata={"format": "pt", **(metadata or {})})
    # One token for each byte.
    (folder / "vocab.json").write_text(
        json.dumps({char: index for index, char in enumerate(sorted(ByteLevel.alphabet()))})
    )
    (folder / "merges.txt").write_text("")
    return folder
