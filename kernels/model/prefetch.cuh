// Brings part of a later projection's weights into L2, while memory would otherwise idle.
#pragma once

namespace stepgraph {

// The first `bytes` of each span. Spread like this, they leave that projection something to read
// from memory throughout.
struct Prefetch {
  const char* weights;
  int spans;
  int pitch;  // this and `bytes` are multiples of 16
  int bytes;

  // For the whole grid. Adjacent spans go to different SMs.
  void start() const {
#if __CUDA_ARCH__ >= 900
    const int blocks = gridDim.x * gridDim.y, block = blockIdx.y * gridDim.x + blockIdx.x;
    const int thread = threadIdx.x % 32 * (blockDim.x / 32) + threadIdx.x / 32;
    const long long span = 1ll * thread * blocks + block;
    if (span >= spans) return;
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(weights + span * pitch),
                 "r"(bytes));
#endif
  }
};

}  // namespace stepgraph
