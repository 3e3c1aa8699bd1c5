"""What print sets apart from the running text: initials, raised numbers, margins, speakers' names and other pages."""

import pytest

from tests.media.test_documents import PAGES, chapters, epub, script

PLAY = "ANNA=We sail.|BEN=Not yet."
PACKAGE = """<package xmlns="http://www.idpf.org/2007/opf"><metadata><title>{title}</title></metadata><manifest>
<item id="a" href="a.xhtml" media-type="application/xhtml+xml"/><item id="css" href="a.css" media-type="text/css"/>
{items}</manifest><spine><itemref idref="a"/>{spine}</spine></package>"""
STYLES = "/* x */ .calibre7, p.other { vertical-align: super }\n@media screen { span.c9 { float: right; color: red } }"


def book(folder, body, items="", spine="", title="Salt", cast=(), **files):
    given = {"book.opf": PACKAGE.format(items=items, spine=spine, title=title), "a.css": STYLES, "a.xhtml": body}
    given |= {name.replace("_", "."): content for name, content in files.items()}
    escaped = {f"OPS/{name}": text.encode("ascii", "xmlcharrefreplace").decode() for name, text in given.items()}
    return script(epub(folder / "a.epub", **escaped), cast=cast)


def words(found):
    return " ".join(line.text for line in found.lines)


def voices(found):
    return "|".join(f"{line.speaker}={line.text}" for line in found.lines)


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ('<img class="dropcap" src="t.png" alt="T"/>he boat came in.', "The boat came in."),
        ('<span><img alt="“T"/></span><span>he</span> boat.”', "“The boat.”"),
        ('<div><img alt="[Illustration: T]"/></div>\n<p>he boat.</p>', "The boat."),
        ('<img alt="T"/>The boat.', "The boat."),
        ('<img alt="I"/> went.', "I went."),
        ('A M<img alt="ā"/>ori boat.', "A Māori boat."),
        ('<div><img alt="B"/></div><p>The <img alt="A boat"/>end.</p>', "The end."),
        ("It holds 10<sup>6</sup> litres, or 10<sup>−3</sup> km<sup>3</sup>.", "It holds 10⁶ litres, or 10⁻³ km³."),
        ("It froze in 1947.<sup>3</sup> Nobody crossed.", "It froze in 1947. Nobody crossed."),
        ("In 1947<sup>3</sup> the sea<sup>4</sup> took it<sup>5, 6</sup>.<sup>a</sup>", "In 1947 the sea took it."),
        ("Salt<sup>*</sup> (and rope)<sup>2</sup> went.", "Salt (and rope) went."),
        ("So (a+b)<sup>2</sup> is 2<sup>n</sup> or 2<sup>x+1</sup>.", "So (a+b)² is 2ⁿ or 2^(x+1)."),
        ("It is 2<sup>1</sup>/<sub>2</sub> miles, or <sup>3</sup>⁄<sub>4</sub>.", "It is 2 1/2 miles, or 3/4."),
        ("On the 4<sup>th</sup>, M<sup>me</sup> Roy had H<sub>2</sub>O.", "On the 4th, Mme Roy had H2O."),
        ("<sup>1</sup>It began. <sup>2</sup>It had <sup>14</sup>C.", "It began. It had ¹⁴C."),
        ("<math><msup><mn>10</mn><mn>6</mn></msup></math> m", "10⁶ m"),
        ("2<math><mfrac><mn>1</mn><mn>2</mn></mfrac></math> m", "2 1/2 m"),
        ('The tide <span class="linenum">5</span>turns.<span style="float: right">10</span>', "The tide turns."),
        ('<span style="float:left">1</span>947 was cold.', "1947 was cold."),
    ],
)
def test_a_letter_or_a_number_off_the_line_is_said_as_it_is_meant(tmp_path, written, expected):
    for found in (book(tmp_path, written), script(tmp_path / "a.md", written)):
        assert (words(found), found.notes) == (expected, ())


def test_each_format_has_its_own_ways_to_raise_a_number_and_to_number_lines(tmp_path):
    styled = 'It holds 10<span class="calibre7">6</span> litres.<span class="x c9">15</span>'
    assert words(book(tmp_path, styled)) == "It holds 10⁶ litres."
    assert words(script(tmp_path / "a.md", "![T](t.png)he 10^6^ is 2^1^/~2~.")) == "The 10⁶ is 2 1/2."
    assert words(script(tmp_path / "a.txt", "In 1947.³ it was 2¹/₂ m², or 10⁶.")) == "In 1947. it was 2 1/2 m², or 10⁶."
    assert words(script(tmp_path / "a.srt", "1\n00:00:01,000 --> 00:00:02,000\n10<sup>6</sup> m\n")) == "10⁶ m"
    poem = "\n".join(f"the tide goes out{f'      {line}' * (line % 5 == 0)}" for line in range(1, 12))
    for name in ("a.txt", "a.md"):
        assert words(script(tmp_path / name, poem)) == " ".join(["the tide goes out"] * 11)
        assert words(script(tmp_path / name, "Tea     5\nCoffee    10")) == "Tea 5 Coffee 10"


@pytest.mark.parametrize(
    ("suffix", "written", "expected"),
    [
        *(
            (suffix, written, PLAY)
            for suffix in (".txt", ".md")
            for written in (
                "ANNA (softly): We sail.\n\nBen [aside]: Not yet.",
                "ANNA. We sail.\nBEN (rising). Not yet.",
                "ANNA — We sail.\n\nBEN.—Not yet.",
                "ANNA\nWe sail.\n\nBen\nNot yet.",
                "ANNA.\n\nWe sail.\n\nBEN (V.O.)\n(softly)\nNot yet.",
                "_Anna._ We sail.\n\n_Ben_. Not yet.",
            )
        ),
        (".md", "**Anna.** We sail.\n**Ben** (softly) Not yet.", PLAY),
        (".md", "**ANNA**: We sail.\n\n**BEN**\nNot yet.", PLAY),
        (".md", "| | |\n|-|-|\n| Anna | We sail. |\n| **Ben:** | Not yet. |", PLAY),
        (".md", "Anna\n: We sail.\n\nBen\n: Not yet.", PLAY),
        (".epub", "<table><tr><td>Anna</td><td>We sail.</td></tr><tr><th>Ben</th><td>Not yet.</td></tr></table>", PLAY),
        (".epub", '<p><span class="speaker">Anna</span> We sail.</p><p><b>Ben</b><br/>Not yet.</p>', PLAY),
        (
            ".epub",
            "<table><tr><td>Anna</td><td><p>Go.</p><p>Now.</p></td></tr><tr><td/><td>Exit.</td></tr></table>",
            "ANNA=Go.|ANNA=Now.|None=Exit.",
        ),
        (".md", "BEN\nNot yet.\nWait.\n\nHe sat.", "BEN=Not yet. Wait.|None=He sat."),
        (".md", "**Anna** came in.\n\nAnna. That was it.", "None=Anna came in.|None=Anna. That was it."),
        (".md", "ANNA, a sailor.\n\nHe called for\nAnna.", "None=ANNA, a sailor.|None=He called for Anna."),
        (".md", "- ANNA\n- BEN\n\nA pier.", "None=ANNA|None=BEN|None=A pier."),
        (".md", "ANNA\n\nBEN\n\nANNA: Go.\n\nBEN", "None=ANNA|None=BEN|ANNA=Go.|None=BEN"),
        (".md", "# ANNA\n\nIt rained.", "None=ANNA|None=It rained."),
    ],
)
def test_a_turn_has_its_voice_and_not_its_name_and_prose_stays_whole(tmp_path, suffix, written, expected):
    cast = ["ANNA", "BEN"]
    found = (
        book(tmp_path, written, cast=cast) if suffix == ".epub" else script(tmp_path / f"a{suffix}", written, cast=cast)
    )
    assert voices(found) == expected


def test_a_page_of_another_kind_is_read_from_its_fallback(tmp_path):
    items = """<item id="x" href="b.xml" media-type="application/xml" fallback="y"/>
        <item id="y" href="b.png" media-type="image/png" fallback="z"/>
        <item id="z" href="b.xhtml" media-type="application/xhtml+xml"/>"""
    found = book(tmp_path, "<p>It came.</p>", items, '<itemref idref="x"/>', b_xhtml="<p>Then it rained.</p>")
    assert (words(found), found.notes) == ("It came. Then it rained.", ())


@pytest.mark.parametrize(
    ("body", "item", "linear", "note"),
    [
        ("", 'href="b.xml" media-type="application/xml" fallback="x"', "yes", "a page that is not text, at “b.xml”"),
        ("", 'href="b.xhtml"', "no", "a page that is outside the reading order, at “Then it rained.”"),
        ("", 'href="cover.xhtml"', "yes", "a long page that is marked as a cover"),
        ("<pre><code>rm a</code></pre><pre><code>b</code></pre>", "", "", "code, in 2 places, first at “rm a”"),
        ("<p hidden>The answer.</p>", "", "", "hidden text, at “The answer.”"),
        (
            '<p><img src="t.png"/>he boat.</p>',
            "",
            "",
            "a picture that seems to be a word's first letter, at “he boat.”",
        ),
    ],
)
def test_what_is_left_out_and_is_not_on_the_list_gets_a_note(tmp_path, body, item, linear, note):
    listed = (f'<item id="x" {item}/>', f'<itemref idref="x" linear="{linear}"/>') if item else ()
    found = book(tmp_path, f"<p>It came.</p>{body}", *listed, b_xhtml="Then it rained.", cover_xhtml="Rain. " * 600)
    (only,) = found.notes
    assert only.startswith(f"Left out: {note}")


@pytest.mark.parametrize("contents", ["<ncx><docTitle>Salt & Rope</docTitle></ncx>", "", None])
def test_damaged_contents_cost_only_their_titles(tmp_path, contents):
    found = script(epub(tmp_path / "a.epub", **{"OPS/toc.ncx": contents}))
    assert chapters(found) == [("I", "I"), ("II", "II")]
    assert "chapters are taken from the headings" in found.notes[0]


def test_a_chapter_whose_place_is_missing_starts_its_page_or_is_noted(tmp_path):
    page = PAGES["z first.xhtml"].replace('id="one"', "").replace('id="two"', "")
    found = script(epub(tmp_path / "a.epub", **{"OPS/z first.xhtml": page}))
    assert chapters(found) == [("Night", "I")]
    assert found.notes[0] == "Left out: a chapter mark that leads nowhere, at “Day”."


def test_a_title_may_have_a_bare_ampersand(tmp_path):
    assert book(tmp_path, "Yes.", title="Salt & Rope &amp; Tar").title == "Salt & Rope & Tar"
