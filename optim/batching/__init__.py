"""Many sequences in one step: the decoder, the plan of a step, and the buckets that its rows are padded to."""
