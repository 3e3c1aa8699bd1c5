import os
import threading

import pytest

from zerostream.core.errors import RequestError
from zerostream.core.outputs import check_outputs, replacing, write_file


def test_a_link_is_written_through_and_the_file_keeps_its_mode(tmp_path):
    (real := tmp_path / "real").write_text("old")
    real.chmod(0o600)
    (link := tmp_path / "link").symlink_to(real)
    write_file(link, "new")
    assert (link.is_symlink(), real.read_text(), real.stat().st_mode & 0o777) == (True, "new", 0o600)
    assert sorted(tmp_path.iterdir()) == [link, real]
    with pytest.raises(RequestError, match="two outputs"):
        check_outputs([link, real], [])


def test_a_named_pipe_is_written_in_place(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=write_file, args=(pipe, "sound"))
    writer.start()
    assert pipe.read_text() == "sound"
    writer.join()
    assert pipe.is_fifo()


def test_two_runs_cannot_write_one_file(tmp_path):
    with replacing(tmp_path / "a") as file:
        file.write(b"first")
        with pytest.raises(RequestError, match="another run is writing it"):
            write_file(tmp_path / "a", "second")
    assert (tmp_path / "a").read_text() == "first"
