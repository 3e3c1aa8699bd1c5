"""What Whisper's decoder needs beyond `batched`, with the same promise: a row's result never depends on the others.

`choose` keeps a state for each sequence, as int64: its latest `TOKEN`, its `PHASE`, the `EARLIEST` timestamp that may
come, the `KEY` of its next noise, its `TEMPERATURE` in millionths, and a token that is `FORCED` on it, or -1.

A sequence is asked its `LANGUAGE`, and then for its `FIRST` timestamp. From there on it is a run of segments: a
timestamp has `OPENED` one, `TEXT` follows, and a later timestamp has `CLOSED` it.
"""

TOKEN, PHASE, EARLIEST, KEY, TEMPERATURE, FORCED = range(FIELDS := 6)
LANGUAGE, FIRST, OPENED, TEXT, CLOSED = range(PHASES := 5)
