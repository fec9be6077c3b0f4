// cp.async: 16-byte copies from global to shared memory.
#pragma once

#include <cute/arch/copy_sm80.hpp>

namespace stepgraph {

// Starts copying 16 bytes. If not `valid`, it reads nothing and writes zeros.
inline void copy_or_zero(uint4& target, const char* source, bool valid) {
  using Copy = cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>;
  Copy::copy(*reinterpret_cast<const uint4*>(source), target, valid);
}

// Starts copying 16 bytes. If not `valid`, it reads nothing and writes zeros, so whatever unused
// slots hold never meets an MMA. Pages are read once, and marking them to be evicted first keeps
// the plan, the queries and the partials in L2. CuTe's cp.async atoms take no cache hint.
inline void copy_chunk(char* target, const char* source, bool valid) {
  unsigned long long policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile(
      "{ .reg .pred skip; setp.eq.u32 skip, %2, 0;"
      "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, skip, %3; }" ::"r"(
          cute::cast_smem_ptr_to_uint(target)),
      "l"(source), "r"(int(valid)), "l"(policy));
}

// The same for a head that is half of a 128-byte line. Another block will soon read the other half,
// so the line is fetched whole, and is not the first to be evicted.
inline void copy_shared_chunk(char* target, const char* source, bool valid) {
  copy_or_zero(*reinterpret_cast<uint4*>(target), source, valid);
}

// The same for 4 bytes.
inline void copy_word(char* target, const char* source, bool valid) {
  using Copy = cute::SM80_CP_ASYNC_CACHEALWAYS_ZFILL<unsigned>;
  Copy::copy(*reinterpret_cast<const unsigned*>(source), *reinterpret_cast<unsigned*>(target),
             valid);
}

// Starts bringing a line of 128 bytes into L2.
inline void prefetch_to_l2(const char* source) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(source));
}

// The same address, which the compiler no longer knows to be equal in all lanes. Targets of
// copy_chunk must pass through here: for a hinted copy whose target has such a part, NVRTC 13.0
// emits an illegal instruction on sm_90.
inline char* per_lane(char* shared) {
  const unsigned address = cute::cast_smem_ptr_to_uint(shared) ^ threadIdx.y;  // always 0
  return static_cast<char*>(__cvta_shared_to_generic(address));
}

}  // namespace stepgraph
