"""The workloads, in the order of their tabs."""

from zerostream.kind import Kind
from zerostream.speech.kind import SpeechKind
from zerostream.text.kind import TextKind
from zerostream.video.kind import VideoKind

KINDS: dict[str, Kind] = {"speech": SpeechKind(), "video": VideoKind(), "text": TextKind()}
