"""The PyTorch trainers under DDP and FSDP2. The cases are in tests/trainer_ranks."""

from helpers import need_module
from trainer_ranks import launched_tests

for name in ("torch", "accelerate", "transformers", "lightning"):
    need_module(name)

test_on_two_ranks = launched_tests("torch", 2, "trainer_ranks.torch_cases")
