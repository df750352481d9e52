#include "launch.cuh"

#include <algorithm>
#include <cstring>

namespace aelfast {
namespace {

constexpr int kUploadWords = 256;

struct Upload {
  int64_t* target;
  int64_t words[kUploadWords];
};

__global__ void upload_kernel(const __grid_constant__ Upload upload) {
  upload.target[threadIdx.x] = upload.words[threadIdx.x];
}

}  // namespace

void Queue::upload(void* target, const void* source, size_t bytes) const {
  Upload upload{};
  for (size_t done = 0; done < bytes; done += sizeof upload.words) {
    const size_t part = std::min(bytes - done, sizeof upload.words);
    upload.target = reinterpret_cast<int64_t*>(static_cast<char*>(target) + done);
    std::memcpy(upload.words, static_cast<const char*>(source) + done, part);
    launch("upload", upload_kernel, dim3(1), static_cast<int>(part / sizeof(int64_t)), 0, upload);
  }
}

}  // namespace aelfast
