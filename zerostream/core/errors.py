"""Errors whose message is one line meant for the user."""


class ZerostreamError(Exception):
    """The base. After one of these the worker is still sound."""


class RequestError(ZerostreamError):
    """The input cannot be served. Raised before any GPU time."""


class CheckpointError(ZerostreamError):
    """The model is missing, damaged or of a kind that is not supported."""


class DownloadError(CheckpointError):
    """The hub did not hand the model over."""


class RunError(ZerostreamError):
    """The model ran, and its result cannot be used."""


class Overloaded(ZerostreamError):
    """Every slot is taken and the queue is full. The same request may succeed later."""
