import shutil

import pytest

from tests.workloads.text.folders import byte_fallback, byte_level, write_model


@pytest.fixture(scope="session")
def chat_folders(tmp_path_factory):
    return {make.__name__: write_model(tmp_path_factory.mktemp("chat"), make()) for make in (byte_level, byte_fallback)}


@pytest.fixture
def folder(chat_folders, tmp_path):
    """A copy of a good folder, to edit."""
    return shutil.copytree(chat_folders["byte_level"], tmp_path / "my model")
