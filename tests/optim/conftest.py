import pytest
import torch


@pytest.fixture
def exact_convolutions(monkeypatch):
    """On a GPU they are TF32 by default, which turns a change in the last bit into one in the third digit."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
