import json

import pytest

from zerostream.core.errors import RequestError
from zerostream.frontends.cli.serve import _tabs_for


@pytest.mark.parametrize(
    ("files", "tab"),
    [
        ({"config.json": {"model_type": "t2v", "ffn_dim": 8960, "num_heads": 12}}, "video"),
        ({"chunkwise/model.pt": ""}, "video"),
        ({"config.json": {"model_type": "qwen3_tts"}}, "speech"),
        ({"config.json": {"model_type": "whisper"}}, "transcription"),
        ({"config.json": {"model_type": "llama"}}, "text"),
    ],
)
def test_a_folder_goes_to_the_tab_that_it_fits(files, tab, tmp_path):
    with pytest.raises(RequestError, match="Cannot tell what kind of model"):
        _tabs_for(str(tmp_path))
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(content))
    assert _tabs_for(str(tmp_path)) == [tab]
