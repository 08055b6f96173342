"""State that is not an ordinary tensor on its weight's device: packed in 8 bits, or offloaded."""
