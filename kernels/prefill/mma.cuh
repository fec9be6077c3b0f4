// A consumer's two MMAs, with 64 rows of results:
//   gemm_ss   D  = A B^T   for its own rows of tile A, and all of tile B
//   gemm_rs   D += W B     for weights in registers, and kDim of B's columns from a block of them
//   on
// Either may only start the MMA, and `wait` ends all but the last few. With g = lane / 4 and
// t = lane % 4, D[4j + i] is row g + 8 * (i / 2) of the warp's 16, and column 8j + 2t + i % 2.
#pragma once

#include "../attention/softmax.cuh"
#include "../common/mma.cuh"
#include "pipeline.cuh"
#include "smem_tile.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "wgmma.cuh"
#endif

namespace stepgraph::prefill {

constexpr int sums_for(int dim) { return round_up(dim, 64) / 2; }

// Of the `kHeld` rows that the consumers hold between them.
template <int kHeld = 128>
int held_row(int half) {
  return (threadIdx.x - kWarpgroup) / 32 * 16 % kHeld + threadIdx.x % 32 / 4 + 8 * half;
}
inline int streamed_row(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

template <class T, int kCount>
struct alignas(16) FragmentA {
  unsigned pairs[kCount / 2];

  template <int kFrom = 0, int kTo = kCount>
  void set(const float (&values)[kCount]) {
#pragma unroll
    for (int i = kFrom / 2; i < kTo / 2; ++i) pairs[i] = pack<T>(values[2 * i], values[2 * i + 1]);
  }
};

template <int kCount>
struct alignas(16) FragmentA<float, kCount> {
  float values[kCount];

  void set(const float (&given)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = given[i];
  }
};

struct Synchronous {
  static constexpr bool kAsynchronous = false;

  template <int kPending, class... Results>
  static void wait(Results&...) {}
};

template <class T>
struct WarpMma : Synchronous {
  template <class A, class B>
  static void gemm_ss(float (&d)[B::kRows / 2], const A& a, const B& b) {
    const unsigned lane = threadIdx.x % 32, first_row = held_row(0) & -16;
#pragma unroll
    for (float& each : d) each = 0;
#pragma unroll
    for (int step = 0; step < A::kSteps; ++step) {
      unsigned left[4], right[4];
      ldmatrix(&a.at(first_row + lane % 16, 2 * step + lane / 16), left);
#pragma unroll
      for (int j = 0; j < B::kRows / 16; ++j) {
        ldmatrix(&b.at(16 * j + lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2), right);
        mma_m16n8k16<T>(d + 8 * j, left, right[0], right[1]);
        mma_m16n8k16<T>(d + 8 * j + 4, left, right[2], right[3]);
      }
    }
  }

  template <int kDim, class B>
  static void gemm_rs(float (&d)[sums_for(kDim)], const FragmentA<T, B::kRows / 2>& weights,
                      const B& b, int block = 0) {
    const unsigned lane = threadIdx.x % 32;
#pragma unroll
    for (int step = 0; step < B::kRows / 16; ++step) {
#pragma unroll
      for (int j = 0; j < ceil_div(kDim, 16); ++j) {
        unsigned right[4];
        ldmatrix<true>(&b.at(16 * step + lane % 16, 2 * j + lane / 16, block), right);
        mma_m16n8k16<T>(d + 8 * j, weights.pairs + 4 * step, right[0], right[1]);
        mma_m16n8k16<T>(d + 8 * j + 4, weights.pairs + 4 * step, right[2], right[3]);
      }
    }
  }
};

// By multiply-adds, since tensor cores would round the operands.
struct SimtMma : Synchronous {
  template <class A, class B>
  static void gemm_ss(float (&d)[B::kRows / 2], const A& a, const B& b) {
#pragma unroll
    for (float& each : d) each = 0;
#pragma unroll 1
    for (int chunk = 0; chunk < A::kChunks; ++chunk) {
#pragma unroll
      for (int i = 0; i < B::kRows / 2; ++i) {
        const auto& x = reinterpret_cast<const float4&>(a.at(held_row(i / 2 % 2), chunk));
        const auto& y = reinterpret_cast<const float4&>(b.at(streamed_row(i), chunk));
        d[i] += fmaf(x.x, y.x, x.y * y.y) + fmaf(x.z, y.z, x.w * y.w);
      }
    }
  }

  template <int kDim, class B>
  static void gemm_rs(float (&d)[sums_for(kDim)], const FragmentA<float, B::kRows / 2>& weights,
                      const B& b, int block = 0) {
    const unsigned t = threadIdx.x % 4;
#pragma unroll
    for (int tile = 0; tile < B::kRows / 8; ++tile) {
#pragma unroll 1
      for (int holder = 0; holder < 4; ++holder) {
        float w[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          w[i] = __shfl_sync(kAllLanes, weights.values[4 * tile + i], holder, 4);
        }
#pragma unroll
        for (int j = 0; j < kDim / 8; ++j) {
          const int row = 8 * tile + 2 * holder, chunk = 2 * j + t / 2;
          const float2 x = reinterpret_cast<const float2*>(&b.at(row, chunk, block))[t % 2];
          const float2 y = reinterpret_cast<const float2*>(&b.at(row + 1, chunk, block))[t % 2];
#pragma unroll
          for (int i = 0; i < 4; i += 2) {
            d[4 * j + i] += fmaf(w[i], x.x, w[i + 1] * y.x);
            d[4 * j + i + 1] += fmaf(w[i], x.y, w[i + 1] * y.y);
          }
        }
      }
    }
  }
};

template <class T>
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
using Mma = Either<kSame<T, float>, SimtMma, WarpgroupMma<T>>;
#else
using Mma = Either<kSame<T, float>, SimtMma, WarpMma<T>>;
#endif

// For the whole warp: calls `visit(column / 4, four adjacent columns)` for a quarter of one of the
// thread's two rows. Neighbours trade halves, so that each store fills whole sectors.
template <int kDim, class Visit>
void each_four(const float (&sums)[sums_for(kDim)], int half, float factor, Visit visit) {
  const unsigned t = threadIdx.x % 4;
  const bool odd = t % 2;
#pragma unroll
  for (int j = 0; j < ceil_div(kDim, 16); ++j) {
    const float *low = sums + 8 * j + 2 * half, *high = low + 4;
    const float x = __shfl_xor_sync(kAllLanes, odd ? low[0] : high[0], 1);
    const float y = __shfl_xor_sync(kAllLanes, odd ? low[1] : high[1], 1);
    const float4 four = odd ? float4{x, y, high[0], high[1]} : float4{low[0], low[1], x, y};
    if (16 * j + 8 < kDim || !odd) {
      visit(4 * j + 2 * odd + t / 2,
            float4{four.x * factor, four.y * factor, four.z * factor, four.w * factor});
    }
  }
}

// For the whole warp: writes one of the thread's two rows, as far as `columns`, to `row` of
// `results`, unless it is null.
template <class Out, int kDim>
void write_row(const Results& results, char* row, const float (&sums)[sums_for(kDim)], int half,
               float factor, int columns = kDim) {
  const auto write = [&](long long stride, bool packed) {
    each_four<kDim>(sums, half, factor, [&](int column, float4 four) {
      if (!row || (columns < kDim && 4 * column >= columns)) return;
      store_four<Out>(row + 4 * column * stride, stride, four, packed);
    });
  };
  results.packed ? write(sizeof(Out), true) : write(results.out.element, false);
}

}  // namespace stepgraph::prefill
