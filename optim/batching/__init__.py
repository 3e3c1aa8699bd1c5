"""Many sequences in one step: the decoder, and the buckets that its rows are padded to."""
