"""The workloads, in the order of their tabs."""

from zerostream.kind import Kind
from zerostream.speech.kind import SpeechKind
from zerostream.text.kind import TextKind

KINDS: dict[str, Kind] = {"speech": SpeechKind(), "text": TextKind()}
