// Pinned host memory for offloaded state.
#pragma once

#include "../step/job.h"

namespace twinstep {

const PinnedMemory& cuda_pinned_memory();

}  // namespace twinstep
