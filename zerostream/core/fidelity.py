"""How close one arm stays to another, teacher-forced. The library measures it."""

from optim.measure.fidelity import MAX_KL, MAX_LATENT_ERROR, Fidelity, Score, picture_fidelity, token_fidelity

__all__ = ["MAX_KL", "MAX_LATENT_ERROR", "Fidelity", "Score", "picture_fidelity", "token_fidelity"]
