// The kernels' memory, from allocator.cpp. Any thread may call these, also in a forked child.
#pragma once

#include "api.h"

namespace aelfast {

struct Block {
  void* data;  // Starts a cache line.
  Index bytes;
};

// At least `bytes`, uninitialised. Throws std::bad_alloc.
Block allocate(Index bytes);
void release(Block block);

// Returns the cached blocks to the system, and gives their size in bytes.
Index empty_cache();

}  // namespace aelfast
