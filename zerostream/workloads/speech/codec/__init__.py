"""From frames of codes to sound: `vocoder` for the single path, and `batched_vocoder` for the batched one."""
