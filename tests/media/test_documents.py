import random
import shutil
import subprocess
import textwrap
import zipfile

import pytest

from zerostream.core.errors import RequestError
from zerostream.media.documents import read_document
from zerostream.media.script import write_script

for module in ("av", "bs4", "mdit_py_plugins", "sentencex"):
    pytest.importorskip(module)

STORY = """---
title: The Lamp & the Sea
author: A. Keeper
---
# One

It was **nearly** dark when Dr. Ré lit the *lamp*[^oil]. See [the chart](https://example.com/chart "A chart").

![A tower](tower.png)

<!-- check this -->
She waited. [pause:2s] Nothing came.

* * *

- wick, 2 m
- [x] `matches`

## Later {#later}

> Fish &amp; chips, <span class="x">3 < 4</span>.

```sh
rm lamp
```

# Two

| Ship | Tons |
|---|---|
| Tern | 40 |

<break time="500ms"/>
The **end** <https://example.com>.

[^oil]: It burned whale oil.
"""
SAID = [
    (0.0, "One"),
    (0.9, "It was nearly dark when Dr. Ré lit the lamp. See the chart."),
    (0.6, "She waited."),
    (2.0, "Nothing came."),
    (1.8, "wick, 2 m"),
    (0.35, "matches"),
    (1.2, "Later"),
    (0.9, "Fish & chips, 3 < 4."),
    (2.0, "Two"),
    (0.9, "Ship, Tons"),
    (0.35, "Tern, 40"),
    (0.5, "The end."),
]
PROSE = [
    "The well-known keeper generally finished his official timetable at five. It was a difficult, unforgiving coast.",
    "Nobody visited the north-east tower in winter, and the north-east wind made certain that nobody wanted to.",
]
SAVED = {
    "clean": str.encode,
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
    "padded": lambda text: ("\n\n" + text.replace("\n", " \n") + "\n\n\x1a").encode(),
    "decomposed": lambda text: text.replace("é", "e\u0301").rstrip().encode(),
}


def script(path, content=None, **given):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return write_script(read_document(path), **given)


def said(path, content=None):
    return [(line.pause, line.text) for line in script(path, content).lines]


def chapters(found):
    return [(line.chapter, line.text) for line in found.lines if line.chapter]


@pytest.mark.parametrize("saved", SAVED)
def test_markdown_is_said_without_its_signs(tmp_path, saved):
    found = script(tmp_path / "a.MD", SAVED[saved](STORY))
    assert [(line.pause, line.text) for line in found.lines] == SAID
    assert (found.title, found.author) == ("The Lamp & the Sea", "A. Keeper")
    assert chapters(found) == [("One", "One"), ("Two", "Two")]


def test_a_rule_at_the_top_is_not_front_matter(tmp_path):
    assert said(tmp_path / "a.md", "---\n\nFirst.\n\n---\n\n    Second.") == [(0, "First."), (1.8, "Second.")]
    assert said(tmp_path / "a.md", '+++\ntitle = "x"\n+++\nFirst.') == [(0, "First.")]


@pytest.mark.skipif(not shutil.which("pandoc"), reason="needs pandoc")
@pytest.mark.parametrize("version", ["epub2", "epub3"])
def test_a_converted_epub_says_what_its_source_says(tmp_path, version):
    (tmp_path / "a.md").write_text(STORY)
    command = ["pandoc", "a.md", "--toc", "-t", version, "-o", "a.EPUB"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    found = script(tmp_path / "a.EPUB")
    assert [(line.pause, line.text.replace("\xa0", " ")) for line in found.lines] == SAID
    assert (found.title, found.author) == ("The Lamp & the Sea", "A. Keeper")
    assert chapters(found) == [("One", "One"), ("Two", "Two")]


@pytest.mark.parametrize("saved", SAVED)
def test_plain_text_has_paragraphs_chapters_lists_and_scenes(tmp_path, saved):
    wrapped = "\n".join(textwrap.wrap(PROSE[0], 50))
    text = f"CHAPTER II.\n\n{wrapped}\n\n* * *\n\nTake:\n- rope\n- _café_ cups[2]\n\nPart of it was 3 m² wide.¹\n"
    assert said(tmp_path / "a.Txt", SAVED[saved](text)) == [
        *[(0, "CHAPTER II."), (0.9, PROSE[0]), (1.8, "Take:"), (0.6, "rope"), (0.35, "café cups")],
        (0.6, "Part of it was 3 m² wide."),
    ]
    assert chapters(script(tmp_path / "a.Txt")) == [("CHAPTER II.", "CHAPTER II.")]


def test_a_paragraph_to_a_line_needs_no_blank_lines(tmp_path):
    long = " ".join(PROSE)
    assert said(tmp_path / "a.txt", f"{long}\n{long}\nYes.") == [(0, long), (0.6, long), (0.6, "Yes.")]


@pytest.mark.parametrize("suffix", [".txt", ".md"])
@pytest.mark.parametrize(
    "hyphen", ["-\n", "\u2010\n", "\xad\n", "\xad", "\u200b", "\u2060", "\x02", "\x1b[0m", "¬\n", "-\r\n"]
)
def test_typesetting_leaves_no_trace(tmp_path, suffix, hyphen):
    text = "\n\n".join(PROSE).replace("well-", "well-\n").replace("north-east wind", "north-\neast wind")
    for head in ("gener", "time", "unfor", "cer"):
        text = text.replace(head, head + hyphen)
    text = text.replace("ffi", "ﬃ").replace("fi", "ﬁ").replace(" at ", "\xa0at\u2009")
    assert said(tmp_path / f"a{suffix}", text) == [(0, PROSE[0]), (0.6, PROSE[1])]


def test_wrapping_and_page_breaks_change_nothing(tmp_path):
    chance = random.Random(0)
    for width in range(30, 100, 3):
        lines = [line for paragraph in PROSE for line in (*textwrap.wrap(paragraph, width), "")]
        inside = [index for index in range(1, len(lines)) if lines[index] and lines[index - 1]]
        page = chance.choice(inside)
        lines[page] = f"\n12\n\n\f{lines[page]}"
        assert said(tmp_path / "a.txt", "\n".join(lines)) == [(0, PROSE[0]), (0.6, PROSE[1])], width


SRT = """1
00:00:01,000 --> 00:00:03,200
{\\an8}<i>The café shut</i>
in

2
00:00:03,400 --> 00:00:05,000 X1:10
<font color="red">1984</font>.

3
00:00:09,000 --> 00:00:10,000
- Fish & chips?
- No.
"""
VTT = """WEBVTT - a title
Kind: captions

STYLE
::cue { color: red }

NOTE not
said

opening
00:01.000 --> 00:03.200 align:start
<c.loud>The café</c> <00:02.000>shut in

00:00:03.400 --> 00:00:05.000
1984.

NOTE nor this

3
00:09.000 --> 00:10.000
<v.first Anna>Fish &amp; chips?</v>
<v Mott>No.
"""
ROLLING = "WEBVTT\n\n" + "".join(
    f"00:00:0{second}.000 --> 00:00:0{second + 1}.000 align:start position:0%\n{cue}\n\n"
    for second, cue in enumerate(
        [" \nwe<00:00:00.500><c> sail</c>", "we sail\n ", "we sail\nat<00:00:02.500><c> dawn</c>"]
    )
)


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize(("name", "text"), [("a.SRT", SRT), ("a.vtt", VTT)], ids=["srt", "vtt"])
def test_subtitles_are_said_as_sentences(tmp_path, name, text, saved):
    expected = [(0, "The café shut in 1984."), (0.6, "Fish & chips?"), (0.6, "No.")]
    assert said(tmp_path / name, SAVED[saved](text)) == expected


def test_webvtt_names_its_speakers_and_rolling_captions_are_said_once(tmp_path):
    assert [line.speaker for line in script(tmp_path / "a.vtt", VTT, cast=["MOTT"]).lines] == [None, None, "MOTT"]
    assert said(tmp_path / "a.vtt", ROLLING) == [(0, "we sail at dawn")]


PAGES = {
    "z first.xhtml": """<?xml version="1.0" encoding="ISO-8859-1"?><html><head><title/></head><body>
        <h2><a id="one"/>I</h2><p><span class="drop">C</span>af\xe9&nbsp;lights<a href="n.html#n1"><sup>1</sup></a>
        <span epub:type="pagebreak">7</span>shone, as in <a href="#sum">(2)</a>.</p><p id="sum">(2) Still said.</p>
        <aside epub:type="footnote">A note.</aside>
        <h2 id="two">II</h2><p><ruby>Dawn<rt>dawn</rt></ruby>.</body></html>""",
    "answers.xhtml": "<p>Out of the reading order.</p>",
    "n.html": '<p>The last page.</p><p><a id="n1" href="z%20first.xhtml">1</a>. An older note.</p>',
}


def epub(path, folder="", **changed):
    items = "".join(
        f'<item id="p{number}" href="{name.replace(" ", "%20")}" media-type="application/xhtml+xml"/>'
        for number, name in enumerate(PAGES)
    )
    points = "".join(
        f'<navPoint><navLabel><text>{title}</text></navLabel><content src="z%20first.xhtml#{place}"/></navPoint>'
        for title, place in (("Night", "one"), ("Day", "two"))
    )
    files = {
        "META-INF/container.xml": '<container><rootfile full-path="OPS/book.opf"/></container>',
        "OPS/book.opf": f"""<package xmlns="http://www.idpf.org/2007/opf"><manifest>{items}
            <item id="ncx" href="toc.ncx" media-type="application/x-dtbncx+xml"/></manifest>
            <spine><itemref idref="p0"/><itemref idref="p1" linear="no"/><itemref idref="p2"/></spine></package>""",
        "OPS/toc.ncx": f"<ncx><navMap>{points}</navMap></ncx>",
        **{f"OPS/{name}": page for name, page in PAGES.items()},
        **changed,
    }
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in sorted(files.items()):
            if content is not None:
                archive.writestr(folder + name, content.encode("latin-1"))
    return path


def encryption(name):
    return {"META-INF/encryption.xml": f'<encryption><CipherReference URI="{name}"/></encryption>'}


@pytest.mark.parametrize("given", [{}, {"folder": "My Book/"}, encryption("OPS/font.otf")])
def test_an_epub_is_read_in_order_without_its_notes(tmp_path, given):
    found = script(epub(tmp_path / "a.epub", **given))
    expected = ["I", "Café lights shone, as in (2).", "(2) Still said.", "II", "Dawn.", "The last page."]
    assert [line.text for line in found.lines] == expected
    assert chapters(found) == [("Night", "I"), ("Day", "II")]


@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        (encryption("OPS/z%20first.xhtml"), "encrypted"),
        ({"OPS/n.html": None}, "damaged: 'OPS/n.html' is missing"),
        ({"META-INF/container.xml": None}, "damaged: 'META-INF/container.xml' is missing"),
        ({"OPS/book.opf": "<package"}, "damaged: 'OPS/book.opf' is not XML"),
        ({"OPS/n.html": " " * 20_000_001}, "pages unpack to over 20 MB"),
    ],
    ids=range(5),
)
def test_an_epub_that_cannot_be_read_is_named(tmp_path, changed, cause):
    with pytest.raises(RequestError, match=cause):
        read_document(epub(tmp_path / "a.epub", **changed))


@pytest.mark.parametrize(
    ("offset", "value", "cause"),
    [(8, b"\x01", "encrypted"), (24, (2**30).to_bytes(4, "little"), "unpacks to 1,074 MB"), (16, b"crc!", "damaged")],
)
def test_an_archive_is_judged_by_its_index(tmp_path, offset, value, cause):
    content = bytearray(epub(tmp_path / "a.epub").read_bytes())
    start = content.index(b"PK\x01\x02") + offset
    content[start : start + len(value)] = value
    with pytest.raises(RequestError, match=cause):
        script(tmp_path / "a.epub", content)


def test_a_damaged_epub_is_refused_or_read_whole(tmp_path):
    whole, chance = epub(tmp_path / "a.epub").read_bytes(), random.Random(0)
    expected, refused = said(tmp_path / "a.epub"), 0
    for _ in range(150):
        content = bytearray(whole)
        content[chance.randrange(len(content))] ^= 1 << chance.randrange(8)
        try:
            assert said(tmp_path / "a.epub", content) == expected
        except RequestError:
            refused += 1
    assert refused > 50


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.pdf", "%PDF-1.4", r"\.pdf file cannot be narrated: use \.txt, \.md"),
        ("a.epub", "Dear diary", "not an EPUB"),
        ("a.md", "<!-- nothing -->\n![x](y.png)", "no words"),
        ("a.srt", "Dear diary", "no cues"),
        ("a.srt", SRT.replace("00:00:09,000 --> 00:00:10,000", "00:00:09 --> 00:00:10"), "damaged at .*00:00:09"),
        ("a.vtt", VTT.replace("NOTE nor", "Nor"), "damaged at .*00:09"),
        ("a.txt", "Wait [pause:soon] here.", r"\[pause:soon\] has no length"),
        ("a.txt", "Wait [pause:2min] here.", "has no length"),
        ("a.txt", 'Wait <break time="61s"/> here.', "limit is 60 s"),
        ("a.txt", "No [pause:60s]" * 99, "nearly all pauses"),
    ],
    ids=range(10),
)
def test_a_document_that_cannot_be_said_is_named(tmp_path, name, content, cause):
    with pytest.raises(RequestError, match=cause):
        script(tmp_path / name, content)
