// One instruction set's kernels in a process of their own, so that they can be sanitised or emulated without
// Python. remote.py is the other end. Everything on the wire is 8 bytes wide, but for the blocks:
//
//   request: kernel, bf16, blocks, leaves; each block's size and bytes; each leaf
//   reply:   the kernel's Paths; each block's bytes
#include <stdio.h>
#include <stdlib.h>

#include <tuple>
#include <type_traits>
#include <vector>

#include "runtime/allocator.h"

namespace aelfast {

extern const InstructionSet AELFAST_SET;

namespace {

void require(bool condition, const char* otherwise) {
  if (!condition) fprintf(stderr, "server: %s\n", otherwise), abort();
}

void receive(void* to, Index bytes) { require(Index(fread(to, 1, bytes, stdin)) == bytes, "a short request"); }

// A number or a matrix, whichever the kernel wants next. Block -1 is a null pointer.
struct Leaf {
  double real;
  Index whole, block, offset, dtype, rows, cols, stride;
};

struct Call {
  std::vector<char*> blocks;
  std::vector<Leaf> leaves;
  size_t next = 0;
};

struct NextLeaf {
  Call& call;

  operator Matrix() const {
    const Leaf& leaf = call.leaves.at(call.next++);
    char* const data = leaf.block < 0 ? nullptr : call.blocks.at(leaf.block) + leaf.offset;
    return {data, DType(leaf.dtype), leaf.rows, leaf.cols, leaf.stride};
  }
  template <class T>
    requires std::is_arithmetic_v<T>
  operator T() const {
    const Leaf& leaf = call.leaves.at(call.next++);
    return std::is_integral_v<T> ? T(leaf.whole) : T(leaf.real);
  }
};

// Any struct of matrices and numbers: it takes as many leaves as its initialiser has room for.
template <class T, class... Leaves>
T read(Call& call, Leaves... leaves) {
  if constexpr (std::is_convertible_v<NextLeaf, T>)
    return NextLeaf{call};
  else if constexpr (requires { T{leaves..., NextLeaf{call}}; })
    return read<T>(call, leaves..., NextLeaf{call});
  else
    return T{leaves...};
}

template <class Result, class... Arguments>
Paths run(Result (*kernel)(Arguments...), Call& call) {
  const std::tuple<Arguments...> arguments{read<Arguments>(call)...};
  require(call.next == call.leaves.size(), "too many arguments");
  if constexpr (std::is_void_v<Result>)
    return std::apply(kernel, arguments), Paths{};
  else
    return std::apply(kernel, arguments);
}

// AELFAST_KERNELS is KERNEL(name) for each member of Kernels.
#define KERNEL(name) [](const Kernels& kernels, Call& call) { return run(kernels.name, call); },
Paths (*const kRunners[])(const Kernels&, Call&) = {AELFAST_KERNELS};

bool serve() {
  struct {
    Index kernel, bf16, blocks, leaves;
  } header;
  if (!fread(&header, sizeof header, 1, stdin)) return false;
  Call call{std::vector<char*>(header.blocks), std::vector<Leaf>(header.leaves)};
  std::vector<Index> sizes(header.blocks);
  for (Index i = 0; i < header.blocks; ++i) {
    receive(&sizes[i], sizeof(Index));
    call.blocks[i] = (char*)allocate(sizes[i]).data;
    receive(call.blocks[i], sizes[i]);
  }
  receive(call.leaves.data(), header.leaves * sizeof(Leaf));
  const Paths result = kRunners[header.kernel](header.bf16 ? AELFAST_SET.bf16 : AELFAST_SET.widened, call);
  fwrite(&result, sizeof result, 1, stdout);
  for (Index i = 0; i < header.blocks; ++i) fwrite(call.blocks[i], 1, sizes[i], stdout), free(call.blocks[i]);
  return fflush(stdout) == 0;
}

}  // namespace

// Never reused, and not a byte longer than was asked for, so that the sanitiser sees every stray access.
Block allocate(Index bytes) {
  void* data;
  require(posix_memalign(&data, 64, bytes) == 0, "out of memory");
  return {data, bytes};
}

void release(Block block) { free(block.data); }

}  // namespace aelfast

int main() {
  while (aelfast::serve()) {
  }
}
