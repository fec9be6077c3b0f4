// Programmatic edges. CUTLASS's wrappers for these two instructions take 2.5 s to compile.
//
// Our kernels keep one rule: release the next kernel only after waiting for the previous one, and
// never end without waiting. So when a kernel starts early, only its predecessor is still running.
#pragma once

#ifdef TRACE
#define STAMP(i)                                                                                \
  if (threadIdx.x == 0) {                                                                       \
    long long t;                                                                                \
    asm volatile("mov.u64 %0,%globaltimer;" : "=l"(t)::"memory");                               \
    ((long long*)                                                                               \
         args.partials.values)[(1 << 20) + (blockIdx.y * gridDim.x + blockIdx.x) * 16 + i] = t; \
  }
#else
#define STAMP(i)
#endif
namespace stepgraph {

// Waits until the previous kernel has ended and its writes are visible, then lets the next start.
// Behind an ordinary edge there is nothing to wait for.
inline void wait_then_release() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace stepgraph
