// Hopper's asynchronous instructions, after the PTX manual. A copy lands as early as it may, and a product reads
// shared memory and writes its result as late as it may, so a missing wait gives a wrong result.
#include <deque>
#include <map>

#include "blocks.h"
#include "hopper_ptx.h"

namespace aelfast::hopper {
namespace {

struct Mbarrier {
  int arrivals, pending, bytes, phase;
};
struct Product {
  int columns;
  bool row_major, in_registers, add;
  float* d;
  unsigned a, b;
  std::array<uint16_t, 32> left;  // This thread's two rows.
};

std::map<unsigned, Mbarrier> mbarriers;
int named_arrivals[16];
std::deque<std::vector<Product>> groups[512];  // Each thread's, with the open one last.

void complete(unsigned barrier, int arrivals, int bytes) {
  Mbarrier& own = mbarriers.at(barrier);
  own.pending -= arrivals, own.bytes -= bytes;
  if (own.pending < 0) host::fail("too many arrivals at an mbarrier");
  if (own.pending == 0 && own.bytes == 0) own.pending = own.arrivals, own.phase ^= 1;
}

// The 128-byte swizzle is a function of the address.
uint16_t& swizzled(unsigned address) {
  return *reinterpret_cast<uint16_t*>(at_address(address ^ (address >> 7 & 7) << 4));
}

// Entry k of an operand's row or column `index`.
uint16_t entry(unsigned descriptor, bool row_major, int index, int k) {
  const unsigned start = (descriptor & 0x3fff) * 16, leading = (descriptor >> 16 & 0x3fff) * 16;
  return swizzled(start + (row_major ? index / 64 * leading + k * 128 + index % 64 * 2 : index * 128 + k * 2));
}

void finish(Product& p) {
  const int lane = threadIdx.x % 32, row = threadIdx.x / 32 % 4 * 16 + lane / 4;
  for (int i = 0; i < 32 && !p.in_registers; ++i) p.left[i] = entry(p.a, false, row + i / 16 * 8, i % 16);
  for (int i = 0; i < p.columns / 2; ++i) {
    float sum = p.add ? p.d[i] : 0.0f;
    for (int k = 0; k < 16; ++k) {
      const unsigned right = entry(p.b, p.row_major, i / 4 * 8 + lane % 4 * 2 + i % 2, k);
      sum += __uint_as_float(unsigned{p.left[i / 2 % 2 * 16 + k]} << 16) * __uint_as_float(right << 16);
    }
    p.d[i] = sum;
  }
}

}  // namespace

int uniform(int value) {
  if (host::ballot(value != __shfl_sync(0, value, 0))) host::fail("a warp disagrees on a uniform value");
  return value;
}

void named_barrier(int id, int threads) {
  const int last = (named_arrivals[id]++ / threads + 1) * threads;
  host::wait_until([=] { return named_arrivals[id] >= last; });
}

void mbarrier_init(unsigned barrier, int arrivals) { mbarriers[barrier] = {arrivals, arrivals, 0, 0}; }
void mbarrier_arrive_expecting(unsigned barrier, int bytes) { complete(barrier, 1, -bytes); }
void mbarrier_wait(unsigned barrier, int parity) {
  const Mbarrier* own = &mbarriers.at(barrier);
  host::wait_until([=] { return own->phase != parity; });
}

void bulk_copy(unsigned target, const void* source, int bytes, unsigned barrier) {
  if ((target | reinterpret_cast<size_t>(source) | bytes) % 16) host::fail("a bulk copy is not aligned");
  std::memcpy(at_address(target), source, bytes);
  complete(barrier, 0, bytes);
}

void tensor_copy(unsigned target, const CUtensorMap* map, int row, int column, unsigned barrier) {
  if (target % 1024 || reinterpret_cast<size_t>(map) % 64) host::fail("a tensor copy is not aligned");
  for (int i = 0; i < map->box_rows * 64; ++i) {
    const int64_t y = row + i / 64, x = column + i % 64;
    swizzled(target + 2 * i) = y < map->rows && x < map->columns ? map->data[y * map->stride + x] : 0;
  }
  complete(barrier, 0, map->box_rows * 128);
}

void wgmma(int columns, bool row_major, float* d, const unsigned* registers, unsigned a, unsigned b, bool add) {
  Product product{columns, row_major, registers != nullptr, add, d, a, b, {}};
  if (registers) {  // They are laid out as mma's.
    const auto* quad =
        host::exchange(registers[0], registers[1], registers[2], registers[3]) + threadIdx.x % 32 / 4 * 4;
    for (int i = 0; i < 32; ++i) product.left[i] = quad[i % 8 / 2][i % 16 / 8 * 2 + i / 16] >> i % 2 * 16;
  }
  auto& own = groups[threadIdx.x];
  (own.empty() ? own.emplace_back() : own.back()).push_back(product);
}

void wgmma_commit() { groups[threadIdx.x].emplace_back(); }

void wgmma_finish(size_t pending) {
  for (auto& own = groups[threadIdx.x]; own.size() > pending + 1; own.pop_front()) {
    for (Product& product : own.front()) finish(product);
  }
}

}  // namespace aelfast::hopper

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, int, unsigned, void* data, const cuuint64_t* sizes,
                                const cuuint64_t* strides, const cuuint32_t* box, const cuuint32_t*, int, int, int,
                                int) {
  *map = {static_cast<const uint16_t*>(data), int64_t(sizes[1]), int64_t(sizes[0]), int64_t(strides[0] / 2),
          int(box[1])};
  return (reinterpret_cast<size_t>(data) | strides[0]) % 16 || box[0] != 64 || box[1] > 256;
}
