import random

import pytest

from zerostream.media.speakable import SpeakableText, speakable

CASES = {
    "**Sure!** Here's _one_ `way`: snake_case. 😀👍🏽": "Sure! Here's one way: snake_case.",
    "## Steps\n\n1. Mix\n- Bake it\n> Enjoy": "Steps. 1. Mix. Bake it. Enjoy",
    "See [the docs](https://a.example/x_y) or ![a cat](c.png) [sic].": "See the docs or a cat [sic].",
    "<think>\nHm, a *secret*.\n</think>\n\nIt is 4.": "It is 4.",
    "Run this:\n```py\nprint(1)\n```\nDone<br>now": "Run this: Done now",
    "| A | B |\n|---|:-:|\n| 1 | 2 |\n": "A, B. 1, 2.",
    "2 * 3 is 6, and -5 < 3.5 costs $4 (50%) in C#.": "2 × 3 is 6, and -5 < 3.5 costs $4 (50%) in C#.",
    "你好，**世界**！Ça va ❤️?": "你好，世界！Ça va?",
}


@pytest.mark.parametrize(("written", "said"), CASES.items())
def test_what_is_said_does_not_depend_on_how_the_reply_was_cut(written, said):
    assert speakable(written) == said
    chance = random.Random(0)
    for longest in (1, 3, 3, 7, 7, 20):
        text, left, pieces = SpeakableText(), written, []
        while left:
            pieces.append(text.add(left[: (size := chance.randint(1, longest))]))
            left = left[size:]
        assert "".join(pieces) + text.finish() == said


def test_a_word_is_passed_on_at_once_and_signs_alone_are_not_said():
    text, signs = SpeakableText(), SpeakableText()
    assert [text.add(piece) for piece in ("Hello", ",", " you")] == ["Hello", "", ", you"]
    assert signs.add("... 🙂") + signs.finish() == ""
