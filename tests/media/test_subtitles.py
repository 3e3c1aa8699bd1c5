import random

import pytest

from zerostream.media.subtitles import TranscriptSegment, Word


def segment(texts, times):
    words = tuple(Word(start, start + 0.2, text) for text, start in zip(texts, times, strict=False))
    return TranscriptSegment(1, 0, 30, "".join(texts), words)


@pytest.mark.parametrize(("letter", "space", "width"), [("a", " ", 42), ("語", "", 21)])
def test_a_cue_is_at_most_two_short_lines_and_starts_with_its_words(letter, space, width):
    draw = random.Random(0)
    for _ in range(50):
        texts = [
            space + letter * draw.randint(1, 12) + draw.choice(["", "", "", ","]) for _ in range(draw.randint(1, 60))
        ]
        whole = segment(texts, [at * 0.3 + 2 * (at > 30) for at in range(60)])
        left = list(whole.words)
        for cue in whole.cues():
            lines, letters = cue.text.split("\n"), "".join(cue.text.split())
            assert (len(lines) <= 2, max(line.count(letter) for line in lines) <= width) == (True, True)
            assert max(map(len, lines)) <= 42
            assert cue.start == left[0].start < cue.end <= cue.start + 7
            while letters:
                word = left.pop(0)
                assert letters.startswith(word.text.strip())
                letters = letters.removeprefix(word.text.strip())
            assert cue.end == word.end
        assert not left


def test_a_cue_ends_at_a_pause_and_a_line_at_a_comma():
    texts = [f" {word}" for word in "When the ferry has left, we shall all walk back home. Good.".split()]  # noqa: SIM905
    cues = segment(texts, [*(at / 4 for at in range(11)), 5]).cues()
    assert [cue.text for cue in cues] == ["When the ferry has left,\nwe shall all walk back home.", "Good."]
