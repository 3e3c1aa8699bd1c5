"""The workloads, in the order of their tabs."""

from zerostream.core.spec import WorkloadSpec
from zerostream.workloads.speech.spec import SpeechSpec
from zerostream.workloads.text.spec import TextSpec
from zerostream.workloads.transcription.spec import TranscriptionSpec
from zerostream.workloads.video.spec import VideoSpec

WORKLOADS: dict[str, WorkloadSpec] = {
    "speech": SpeechSpec(),
    "video": VideoSpec(),
    "text": TextSpec(),
    "transcription": TranscriptionSpec(),
}
