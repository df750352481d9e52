// Threads for a compiler that has no OpenMP, such as Apple's.
#pragma once

#include "api.h"

namespace aelfast {

// Calls work(task, part) for every part, on this thread and on up to `threads` - 1 others. A call that finds the pool
// in use does all its parts itself. Any thread may call it, also in a forked child.
void run_in_pool(int threads, Index parts, void (*work)(const void*, Index), const void* task);

}  // namespace aelfast
