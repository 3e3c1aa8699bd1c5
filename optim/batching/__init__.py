"""Many sequences in one step: the decoder, its pool of pages and prefix cache, the plan of a step, and its buckets."""
