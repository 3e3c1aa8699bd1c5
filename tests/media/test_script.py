import pytest

from zerostream.core.errors import RequestError
from zerostream.media.direction import Pronunciations, read_cast
from zerostream.media.documents import plain
from zerostream.media.documents.document import Block, Document, Kind
from zerostream.media.script import write_script

pytest.importorskip("sentencex")


def script(text, **given):
    return write_script(Document(list(plain.blocks(text))), **given)


def test_written_pauses_add_up_and_do_not_follow_the_speed():
    found = script("[pause:1s]One.\n\nTwo. [PAUSE 250 ms]\n\n<break time='1.5s' />Three.[pause]", speed=2)
    assert [(line.pause, line.text) for line in found.lines] == [(1, "One."), (0.3, "Two."), (1.75, "Three.")]
    assert found.closing_pause == 0.6


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ANNA: We sail at 6:30.\nIt rained.\nmott: No.", "ANNA=We sail at 6:30.|None=It rained.|MOTT=No."),
        ("Said ANNA: go.\nBOB: Why?", "None=Said ANNA: go. BOB: Why?"),
        (
            "ANNA: We sail when the\ntide has turned again.\nNot before.",
            "ANNA=We sail when the tide has turned again. Not before.",
        ),
        ("ANNA:\n\nGo.\n\nShe went.", "ANNA=Go.|None=She went."),
        ("ANNA：走吧。[pause:1s]好。", "ANNA=走吧。|ANNA=好。"),
    ],
)
def test_a_line_that_begins_with_a_name_gets_that_voice(text, expected):
    document = Document([Block(Kind.PARAGRAPH, paragraph) for paragraph in text.split("\n\n")])
    lines = write_script(document, cast=["ANNA", "MOTT"]).lines
    assert "|".join(f"{line.speaker}={line.text}" for line in lines) == expected


def test_pronunciations_replace_whole_words_once(tmp_path):
    (tmp_path / "say.txt").write_bytes("# names\r\n\r\nSt. John = Sinjin\r\nsic=\r\n重庆=崇庆\r\n".encode("utf-8-sig"))
    say = Pronunciations(
        ["Mott=Mot", "Mot=\\1", "US=you ess", "C++=see plus plus", "St=Saint", "o'er=over", tmp_path / "say.txt"]
    )
    assert say("Mott's motto, MOTT, Mottled Mot") == "Mot's motto, Mot, Mottled \\1"
    assert (
        say("US and us, C++ Sic St. John, St. Johns O’er 在重庆市")
        == "you ess and us, see plus plus Sinjin, Saint. Johns over 在崇庆市"
    )
    (line,) = script("Dr. Mott", pronounce=say).lines
    assert (line.text, line.written) == ("Dr. Mot", "Dr. Mott")


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        (["ANNA"], "'ANNA' has no '='"),
        (["=ryan"], "nothing before"),
        (["a=ryan", "A=eric"], "twice"),
        (5, "has no '='"),
    ],
)
def test_a_bad_entry_is_named(entries, cause):
    with pytest.raises(RequestError, match=cause):
        read_cast(entries)
