#pragma once

#include <vector>

#include "cuda_runtime.h"

namespace host {
void run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& body);
}
