// The module aelfast._cpu: finds the instruction sets that run here, and hands pointers to their kernels.
#include <pybind11/pybind11.h>

#include <tuple>

#include "runtime/allocator.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif
#ifdef __linux__
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace py = pybind11;

namespace aelfast {

extern const InstructionSet portable, neon_dotprod, avx2, avx_vnni, avx512, avx512_bf16, amx;

namespace {

#ifdef AELFAST_HAS_amx
bool can_use_tiles() {
#if defined(AELFAST_TILE_INSTRUCTIONS)
  return true;
#elif defined(__linux__)
  constexpr unsigned kNeeded = 1u << 22 | 1u << 24 | 1u << 25;  // bfloat16, tiles and bytes.
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & kNeeded) == kNeeded &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}
#endif

#ifdef AELFAST_HAS_avx_vnni
bool has_avx_vnni() {
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a & 1u << 4;
}
#endif

#ifdef AELFAST_HAS_neon_dotprod
bool has_dotprod() {
#if defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__APPLE__)
  return true;
#else
  return false;
#endif
}
#endif

// From the slowest to the fastest.
py::dict usable_sets() {
  py::dict sets;
  const auto offer = [&](const char* name, const InstructionSet& set) {
    constexpr auto kStatic = py::return_value_policy::reference;
    sets[name] = py::make_tuple(py::cast(&set.widened, kStatic), py::cast(&set.bf16, kStatic));
  };
  offer("portable", portable);
#ifdef AELFAST_HAS_neon_dotprod
  if (has_dotprod()) offer("neon_dotprod", neon_dotprod);
#endif
#ifdef AELFAST_HAS_avx2
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return sets;
  offer("avx2", avx2);
#endif
#ifdef AELFAST_HAS_avx_vnni
  if (has_avx_vnni()) offer("avx_vnni", avx_vnni);
#endif
#ifdef AELFAST_HAS_avx512
  if (!__builtin_cpu_supports("avx512vl") || !__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq"))
    return sets;
  offer("avx512", avx512);
#endif
#ifdef AELFAST_HAS_avx512_bf16
  if (!__builtin_cpu_supports("avx512bf16") || !__builtin_cpu_supports("avx512vnni")) return sets;
  offer("avx512_bf16", avx512_bf16);
#endif
#ifdef AELFAST_HAS_amx
  if (can_use_tiles()) offer("amx", amx);
#endif
  return sets;
}

// Reads arguments from a flat tuple. A matrix is None or (address, dtype, rows, cols, stride, owner).
class Reader {
 public:
  explicit Reader(const py::args& args) : args_(args) {}

  template <class T>
  T read() {
    if constexpr (std::is_arithmetic_v<T>) {
      return args_[next_++].cast<T>();
    } else if constexpr (std::is_same_v<T, Matrix>) {
      const py::object item = args_[next_++];
      if (item.is_none()) return {};
      const auto [address, dtype, rows, cols, stride, owner] =
          item.cast<std::tuple<uintptr_t, int, Index, Index, Index, py::handle>>();
      return {(char*)address, DType(dtype), rows, cols, stride};
    } else if constexpr (std::is_same_v<T, Projection>) {
      return {read<Matrix>(), read<Matrix>(), read<float>(), read<float>(), read<Matrix>(), read<Matrix>()};
    } else if constexpr (std::is_same_v<T, Tables>) {
      return {read<Projection>(), read<Matrix>()};
    } else {
      return matrices<T>(std::make_index_sequence<sizeof(T) / sizeof(Matrix)>());
    }
  }

  bool done() const { return next_ == args_.size(); }

 private:
  template <class T, size_t... Fields>
  T matrices(std::index_sequence<Fields...>) {
    return {(void(Fields), read<Matrix>())...};
  }

  const py::args& args_;
  size_t next_ = 0;
};

template <class Result, class... Arguments>
auto method(Result (*Kernels::*kernel)(Arguments...)) {
  return [kernel](const Kernels& kernels, const py::args& args) {
    if (!(kernels.*kernel)) throw py::value_error("this instruction set has no such kernel");
    Reader reader(args);
    const std::tuple<Arguments...> arguments{reader.read<Arguments>()...};
    if (!reader.done()) throw py::type_error("too many arguments");
    const py::gil_scoped_release unlocked;
    if constexpr (std::is_void_v<Result>) {
      std::apply(kernels.*kernel, arguments);
    } else {
      const Paths paths = std::apply(kernels.*kernel, arguments);
      return std::pair(paths.int8, paths.fallback);
    }
  };
}

// A block that Python owns, as a buffer of bytes.
struct Memory {
  const Block block;

  explicit Memory(Index bytes) : block(allocate(bytes)) {}
  Memory(const Memory&) = delete;
  ~Memory() { release(block); }
};

}  // namespace
}  // namespace aelfast

PYBIND11_MODULE(_cpu, module) {
  using namespace aelfast;
  py::class_<Kernels>(module, "Kernels", py::module_local())
      .def("soft_embed", method(&Kernels::soft_embed))
      .def("soft_embed_backward", method(&Kernels::soft_embed_backward))
      .def("cross_entropy", method(&Kernels::cross_entropy))
      .def("log_probs", method(&Kernels::log_probs))
      .def("log_probs_backward", method(&Kernels::log_probs_backward))
      .def("topk", method(&Kernels::topk))
      .def("sample", method(&Kernels::sample))
      .def("sample_nucleus", method(&Kernels::sample_nucleus))
      .def("scan", method(&Kernels::scan))
      .def("scan_backward", method(&Kernels::scan_backward))
      .def("rollout", method(&Kernels::rollout))
      .def("rollout_backward", method(&Kernels::rollout_backward))
      .def("linear", method(&Kernels::linear))
      .def("scaled", method(&Kernels::scaled))
      .def("adam_rows", method(&Kernels::adam_rows))
      .def("few_soft_embed", method(&Kernels::few_soft_embed))
      .def("few_soft_embed_backward", method(&Kernels::few_soft_embed_backward))
      .def("few_cross_entropy", method(&Kernels::few_cross_entropy))
      .def("pack_layout", method(&Kernels::pack_layout))
      .def("quantize", method(&Kernels::quantize))
      .def("packed_embed", method(&Kernels::packed_embed))
      .def("packed_embed_backward", method(&Kernels::packed_embed_backward))
      .def("packed_loss", method(&Kernels::packed_loss))
      .def("packed_topk", method(&Kernels::packed_topk))
      .def("packed_sample", method(&Kernels::packed_sample));
  py::class_<Memory>(module, "Memory", py::module_local(), py::buffer_protocol())
      .def(py::init<Index>())
      .def_buffer(
          [](const Memory& memory) { return py::buffer_info((uint8_t*)memory.block.data, memory.block.bytes); });
  module.def("empty_cache", empty_cache);
  module.attr("SETS") = usable_sets();
#ifdef _OPENMP
  module.attr("OPENMP") = true;
#else
  module.attr("OPENMP") = false;
#endif
}
