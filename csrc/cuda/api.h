// What the Python module calls. aelfast/kernels/gpu/recurrences.py allocates every buffer and names them all.
#pragma once

#include <cstdint>
#include <map>
#include <stdexcept>
#include <string>

namespace aelfast {

// Sizes and addresses by name. Always among them: "dtype" (an Element), "device" and "stream".
struct Arguments {
  std::map<std::string, int64_t> values;

  struct Address {
    int64_t value;
    template <class T>
    operator T*() const {
      return reinterpret_cast<T*>(value);
    }
  };

  int64_t operator[](const std::string& name) const {
    const auto found = values.find(name);
    if (found == values.end()) throw std::invalid_argument("missing argument: " + name);
    return found->second;
  }
  int size(const std::string& name) const {
    const int64_t value = (*this)[name];
    if (value < 0 || value > INT32_MAX) throw std::invalid_argument(name + " is out of range");
    return static_cast<int>(value);
  }
  Address address(const std::string& name) const { return {(*this)[name]}; }
};

enum Element { kFloat32, kBFloat16, kFloat16 };

// The bytes of scratch that `sections` matrices of rows x columns take once they are packed.
int64_t packed_bytes(int sections, int rows, int columns, int element_bytes);
// The bytes of scratch that a rollout's arguments take.
int64_t rollout_bytes();
int cached_graphs();

void scan_forward(const Arguments& arguments);
void scan_backward(const Arguments& arguments);
void rollout_forward(const Arguments& arguments);
void rollout_backward(const Arguments& arguments);
void hopper_sweep(const Arguments& arguments);

}  // namespace aelfast
