// The MMAs of mma.cuh on Hopper's warpgroup instructions, which read tiles in place.
#pragma once

#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>

#include "pipeline.cuh"
#include "smem_tile.cuh"

namespace stepgraph::prefill {

namespace gmma = cute::SM90::GMMA;

template <class T, int kColumns>
struct Atoms;

#define STEPGRAPH_ATOMS(T, TYPES, N)                                                   \
  template <>                                                                          \
  struct Atoms<T, N> {                                                                 \
    using SS = gmma::MMA_64x##N##x16_F32##TYPES##_SS<gmma::Major::K, gmma::Major::K>;  \
    using RS = gmma::MMA_64x##N##x16_F32##TYPES##_RS<gmma::Major::K, gmma::Major::MN>; \
  };
#define STEPGRAPH_BOTH_ATOMS(N) \
  STEPGRAPH_ATOMS(Bfloat16, BF16BF16, N) STEPGRAPH_ATOMS(Float16, F16F16, N)
STEPGRAPH_BOTH_ATOMS(32)
STEPGRAPH_BOTH_ATOMS(64)
STEPGRAPH_BOTH_ATOMS(128)
STEPGRAPH_BOTH_ATOMS(192)
STEPGRAPH_BOTH_ATOMS(256)

template <class T>
class WarpgroupMma {
 public:
  static constexpr bool kAsynchronous = true;

  template <class A, class B, int kCount>
  static void gemm_ss(float (&d)[kCount], const A& a, const B& b) {
    const unsigned long long left = describe(a.chunks[0][64 * consumer_index()], 1);
    const unsigned long long right = describe(b.chunks, 1);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < A::kSteps; ++step) {
      const int block = step / 4, chunk = step % 4 * 2;
      start<typename Atoms<T, B::kRows>::SS>(d, cute::make_index_sequence<kCount>(),
                                             step ? gmma::ScaleOut::One : gmma::ScaleOut::Zero,
                                             advance(left, block * A::kRows * 8 + chunk),
                                             advance(right, block * B::kRows * 8 + chunk));
    }
    cute::warpgroup_commit_batch();
  }

  // It can also take one of `kParts` parts of B's rows, while the earlier ones run.
  template <int kDim, int kPart = 0, int kParts = 1, class FragmentA, class B, int kCount>
  static void gemm_rs(float (&d)[kCount], FragmentA& weights, const B& b, int block = 0) {
    constexpr int kSteps = B::kRows / 16 / kParts, kFirst = kPart * kSteps;
    const unsigned long long right = describe(b.chunks[block], B::kRows * 8);
    if constexpr (kPart == 0) pin(d);
    pin(reinterpret_cast<unsigned (&)[4 * kSteps]>(weights.pairs[4 * kFirst]));
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = kFirst; step < kFirst + kSteps; ++step) {
      const unsigned* w = weights.pairs + 4 * step;
      start<typename Atoms<T, 2 * kCount>::RS>(d, cute::make_index_sequence<kCount>(),
                                               gmma::ScaleOut::One, w[0], w[1], w[2], w[3],
                                               advance(right, 16 * 8 * step));
    }
    cute::warpgroup_commit_batch();
  }

  template <int kPending, class... Results>
  static void wait(Results&... results) {
    cute::warpgroup_wait<kPending>();
    (pin(results), ...);
  }

 private:
  // Keeps the compiler from moving work on these registers across this point.
  template <class Register, int kCount>
  static void pin(Register (&registers)[kCount]) {
#pragma unroll
    for (Register& each : registers) cute::warpgroup_fence_operand(each);
  }

  // Offsets are in chunks. Eight rows of a block take 64.
  static unsigned long long describe(const void* first, int block_offset) {
    cute::GmmaDescriptor descriptor;
    descriptor.bitfield.layout_type_ = int(gmma::LayoutType::B128);
    descriptor.bitfield.leading_byte_offset_ = block_offset;
    descriptor.bitfield.stride_byte_offset_ = 64;
    return descriptor.desc_ | (cute::cast_smem_ptr_to_uint(first) >> 4 & 0x3fff);
  }

  static cute::uint64_t advance(unsigned long long descriptor, unsigned chunks) {
    return descriptor >> 32 << 32 | unsigned(descriptor) + chunks;  // with no carry to work out
  }

  template <class Atom, int kCount, size_t... kIndex, class... Operands>
  static void start(float (&d)[kCount], cute::index_sequence<kIndex...>, gmma::ScaleOut keep,
                    Operands... operands) {
    Atom::fma(operands..., d[kIndex]..., keep);
  }
};

}  // namespace stepgraph::prefill
