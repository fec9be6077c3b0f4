// Warp specialization: warpgroup 0 produces tiles, and one or two consumers multiply them.
// CUTLASS's barriers and pipelines are only for sm_90 and later, so these are in PTX.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/util.hpp>

#include "../common/operands.cuh"

namespace stepgraph::prefill {

constexpr int kWarpgroup = 128;

// The shuffle tells the compiler that a warp never diverges on this.
inline int consumer_index() { return __shfl_sync(kAllLanes, threadIdx.x / kWarpgroup, 0) - 1; }

// Orders ordinary writes to shared memory before wgmma's reads.
inline void fence_for_wgmma() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

struct Barrier {
  unsigned long long state;

  unsigned address() const { return cute::cast_smem_ptr_to_uint(&state); }

  void init(int count) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(count) : "memory");
  }
  void arrive() { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address()) : "memory"); }
  // Arrives once this thread's copies have landed.
  void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address()) : "memory");
  }
  void wait(unsigned parity) const {
    asm volatile(
        "{ .reg .pred done; WAIT:"
#if __CUDA_ARCH__ >= 900
        "mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
#else
        "mbarrier.test_wait.parity.shared.b64 done, [%0], %1;"
#endif
        "@!done bra WAIT; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }
};

template <int kStages>
struct Barriers {
  Barrier full[kStages], empty[kStages];

  void init(int consumers, int arrivals = 2) {
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].init(arrivals * kWarpgroup);
      empty[stage].init(kWarpgroup * consumers);
    }
  }
};

// The producer's or a consumer's position in a ring of stages.
template <int kStages>
class PipelineState {
 public:
  explicit PipelineState(Barriers<kStages>& barriers) : barriers(barriers) {}

  int await_empty() const {
    barriers.empty[stage].wait(parity ^ 1);
    return stage;
  }
  // Once for the thread's copies, and once for its ordinary stores.
  void publish() {
    barriers.full[stage].arrive_after_copies();
    barriers.full[stage].arrive();
    advance();
  }

  // For a ring of one arrival a thread, which has either only copies or only ordinary stores.
  void publish_copies() {
    barriers.full[stage].arrive_after_copies();
    advance();
  }
  void publish_stores() { release_to(barriers.full[stage]); }

  // A stage of ordinary stores needs no `kFence`, since the producer has made it.
  template <bool kFence = true>
  int await_full() const {
    barriers.full[stage].wait(parity);
    if constexpr (kFence) fence_for_wgmma();
    return stage;
  }
  void release() { release_to(barriers.empty[stage]); }

  int position() const { return stage; }
  void advance() {
    if (++stage < kStages) return;
    stage = 0;
    parity ^= 1;
  }

 private:
  void release_to(Barrier& barrier) {
    barrier.arrive();
    advance();
  }

  Barriers<kStages>& barriers;
  int stage = 0;
  unsigned parity = 0;
};

// Ping-pong: two consumers start their MMAs in turn, so one's softmax overlaps the other's MMAs.
template <bool kOn>
class PingPongBarrier {
 public:
  PingPongBarrier() {
    if (own == 1) pass();
  }
  ~PingPongBarrier() {
    if (own == 0) take();
  }
  void take() const {
    if constexpr (kOn) asm volatile("bar.sync %0, 256;" ::"r"(2 + own) : "memory");
  }
  void pass() const {
    if constexpr (kOn) asm volatile("bar.arrive %0, 256;" ::"r"(3 - own) : "memory");
  }

 private:
  const int own = consumer_index();
};

inline void sync_producer() { asm volatile("bar.sync 1, 128;" ::: "memory"); }
inline void sync_consumer() {
  asm volatile("bar.sync %0, 128;" ::"r"(4 + consumer_index()) : "memory");
}

// The block's shared memory. Its barriers can be used once `specialize_warps` has begun.
template <class Config, class Shared>
Shared& open_shared() {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  static_assert(sizeof(Shared) <= Config::kSharedBytes);
  if (threadIdx.x == 0) shared.init_barriers();
  return shared;
}

// On Hopper the producer hands most of its registers to two consumers.
template <class Config, class Produce, class Consume>
void specialize_warps(Produce produce, Consume consume) {
  constexpr int kKept = Config::kProducerRegisters, kTaken = (3 * 168 - kKept) / 2;
  __syncthreads();
  if (consumer_index() < 0) {
    if constexpr (Config::kConsumers == 2) cutlass::arch::warpgroup_reg_dealloc<kKept>();
    produce();
    asm volatile("cp.async.wait_all;" ::: "memory");
  } else {
    if constexpr (Config::kConsumers == 2) cutlass::arch::warpgroup_reg_alloc<kTaken>();
    consume();
  }
}

}  // namespace stepgraph::prefill
