"""One fused optimizer step, with the same bits in PaddlePaddle and PyTorch.

The classes are in `twinstep.torch` and `twinstep.paddle`. This module imports neither framework.
"""

from twinstep._core import instruction_set, instruction_sets, set_instruction_set
from twinstep.core import keywords, old_formats
from twinstep.core.framework.threads import set_num_threads
from twinstep.core.notices import SkippedStepWarning, TwinstepWarning
from twinstep.core.patch import patch

__version__ = "0.2.0"

__all__ = [
    "SkippedStepWarning",
    "TwinstepWarning",
    "instruction_set",
    "instruction_sets",
    "patch",
    "set_instruction_set",
    "set_num_threads",
]

keywords.explain(globals())
old_formats.serve_moved_names()
