"""The word error rate, counted as the Whisper paper does."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Mapping

_CJK = "\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff"


def word_error_rate(said: str, heard: str, language: str | None, spellings: Mapping[str, str]) -> float | None:
    """None if `said` has no words. `language` is a code. Chinese and Japanese are counted by the character."""
    import jiwer

    english = language == "en" or (language is None and all(c.isascii() for c in said if c.isalpha()))
    expected, found = (scored_words(text, spellings if english else None) for text in (said, heard))
    return jiwer.wer(expected, found) if expected else None


def scored_words(text: str, spellings: Mapping[str, str] | None) -> str:
    """Without case and punctuation and, in English, with one spelling for "Mr" and "mister" or "2" and "two"."""
    from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

    text = unicodedata.normalize("NFKC", text).replace("’", "'")
    text = re.sub(r"[][()<>]", " ", text)  # Whisper's normaliser would drop the words between them
    if spellings is not None:
        text = EnglishTextNormalizer(spellings)(text)
    return " ".join(re.findall(rf"(?=\w)[{_CJK}]|[^\W{_CJK}]+", text.lower()))
