// Scratch memory.
#pragma once

#include <memory>
#include <new>

#include "encoding.h"

namespace qruntime {

// Uninitialized, and aligned to a cache line. It aligns by hand, since aligned allocation is slow for small sizes.
template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t count) : memory_(count ? new uint8_t[count * sizeof(T) + kLineBytes - 1] : nullptr) {}

  T* get() const {
    const uintptr_t misalignment = -reinterpret_cast<uintptr_t>(memory_.get()) % kLineBytes;
    return reinterpret_cast<T*>(memory_.get() + misalignment);
  }
  T& operator[](int64_t index) const { return get()[index]; }

 private:
  std::unique_ptr<uint8_t[]> memory_;
};

// A separate stretch of scratch for each thread.
template <class T>
class ThreadBuffers {
 public:
  ThreadBuffers(int threads, int64_t count) : stride_(round_up(count, kLineBytes)), buffer_(threads * stride_) {}

  T* operator[](int thread) const { return buffer_.get() + thread * stride_; }

 private:
  int64_t stride_;
  Buffer<T> buffer_;
};

}  // namespace qruntime
