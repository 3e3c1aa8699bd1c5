"""What ran, how fast, and how faithfully."""
