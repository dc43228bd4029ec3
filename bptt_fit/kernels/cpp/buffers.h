// The arrays of one call from XLA, by the names that fused.py gives them.
#pragma once

#include <algorithm>
#include <string_view>
#include <vector>

#include "routine.h"
#include "xla/ffi/api/ffi.h"

namespace bptt {

namespace ffi = xla::ffi;

// All have the same leading axes, over the replicas.
class Buffers {
 public:
  size_t replicas = 1;

  // `names` has a word for each buffer. Those of several lists or routines repeat, side by side.
  Buffers(std::string_view names, const std::vector<ffi::AnyBuffer>& buffers) : buffers_(buffers) {
    for (size_t start = 0, end; start < names.size(); start = end + 1) {
      end = std::min(names.find(' ', start), names.size());
      names_.push_back(names.substr(start, end - start));
    }
  }

  size_t size(std::string_view name) const { return find(name, 0)->element_count(); }
  int64_t extent(std::string_view name, int from_end, size_t which = 0) const {
    const auto shape = find(name, which)->dimensions();
    return shape[shape.size() - from_end];
  }
  // Null if it is empty or absent.
  template <class T = real>
  __attribute__((noinline)) T* data(std::string_view name, size_t replica, size_t which = 0) const {
    const ffi::AnyBuffer* buffer = find(name, which);
    const size_t size = buffer ? buffer->element_count() / replicas : 0;
    return size ? static_cast<T*>(buffer->untyped_data()) + replica * size : nullptr;
  }

 private:
  __attribute__((noinline)) const ffi::AnyBuffer* find(std::string_view name, size_t which) const {
    for (size_t k = 0; k < names_.size(); ++k) {
      if (names_[k] == name) return &buffers_[k + which];
    }
    return nullptr;
  }

  const std::vector<ffi::AnyBuffer>& buffers_;
  std::vector<std::string_view> names_;
};

}  // namespace bptt
