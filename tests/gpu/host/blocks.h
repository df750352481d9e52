#pragma once

#include <vector>

#include "cuda_runtime.h"

namespace host {
void run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& body);
[[noreturn]] void fail(const char* reason);
// Lets the block's other threads run until `ready`.
void wait_until(const std::function<bool()>& ready);
// Every lane's six words, once all have offered theirs.
const unsigned (*exchange(unsigned a, unsigned b = 0, unsigned c = 0, unsigned d = 0, unsigned e = 0,
                          unsigned f = 0))[6];
}  // namespace host
