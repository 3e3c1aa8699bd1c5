"""The service, its scheduler, and what is resident on the GPU."""
