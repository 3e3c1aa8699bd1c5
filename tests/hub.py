"""Trained models from the hub. Each is pinned, so that a test means the same later, and runs from a cache offline."""

import pytest

from zerostream.workloads.text import loader as text
from zerostream.workloads.transcription import loader as transcription

REVISIONS = {
    **text.REVISIONS,
    **transcription.REVISIONS,
    "HuggingFaceTB/SmolLM2-360M-Instruct": "a10cc1512eabd3dde888204e902eca88bddb4951",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": "714eb0fa89d2f80546fda750413ed43d93601a13",
    "distilbert/distilgpt2": "2290a62682d06624634c1f46a6ad5be0f47f38aa",
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "facebook/wav2vec2-base-960h": "22aad52d435eb6dbaf354bdad9b0da84ce7d6156",
    "google-t5/t5-small": "df1b051c49625cf57a3d0d8d3863ed4d13564fe4",
    "microsoft/resnet-50": "34c2154c194f829b11125337b98c8f5f9965ff19",
    "sentence-transformers/all-MiniLM-L6-v2": "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
}


def downloaded(repo_id):
    """Its folder."""
    from huggingface_hub import snapshot_download

    files = ["*.json", "*.txt", "model.safetensors"]
    try:
        return snapshot_download(repo_id, revision=REVISIONS[repo_id], allow_patterns=files)
    except OSError as error:
        pytest.skip(f"needs {repo_id} from the hub: {error}")
