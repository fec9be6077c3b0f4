// A kAdd epilogue (epilogue.cuh) that needs a row whole: it mixes the results of the row's experts
// in the order of their rank, or normalises the sums first. Grid: rows.
#include "../common/async_copy.cuh"
#include "epilogue.cuh"

namespace stepgraph {

struct ResidualArguments {
  const float* sums;    // [row][terms][features]
  const float* shares;  // [row][terms], or null for 1. A term whose share is 0 may hold anything
  const float* norm_weight;  // [features], or null
  Epilogue epilogue;
  int rows;
  int terms;  // up to 32
};

// A thread takes two pairs at a time, so that a row of up to 4,096 waits for memory once.
struct Pairs {
  int first, features;

  template <class Visit>
  void each(Visit visit) const {
    if (first < features) visit(0, first);
    if (first + 2 * blockDim.x < features) visit(1, first + 2 * blockDim.x);
  }
};

// For a whole warp, whose lane i has the `own_share` of term i.
inline void mix(const ResidualArguments& args, int row, const Pairs& pairs, float own_share,
                float2 (&totals)[2]) {
  constexpr int kTogether = 8;
#pragma unroll 1
  for (int first = 0; first < args.terms; first += kTogether) {
    float2 sums[kTogether][2] = {};
#pragma unroll
    for (int j = 0; j < kTogether; ++j) {
      if (first + j >= args.terms) continue;
      const int term = row * args.terms + first + j;
      const float* const own = args.sums + 1ll * term * args.epilogue.features;
      pairs.each([&](int i, int feature) { sums[j][i] = load_pair(own + feature); });
    }
#pragma unroll
    for (int j = 0; j < 2 * kTogether; ++j) {
      const float share = __shfl_sync(kAllLanes, own_share, first + j / 2);
      const float2 term = share == 0 ? float2{} : sums[j / 2][j % 2];
      totals[j % 2] = {fmaf(share, term.x, totals[j % 2].x), fmaf(share, term.y, totals[j % 2].y)};
    }
  }
}

inline float sum_block(float value, float (&warps)[32]) {
  value = sum_lanes(value);
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
  __syncthreads();
  return sum_lanes(threadIdx.x % 32 < blockDim.x / 32 ? warps[threadIdx.x % 32] : 0);
}

template <class Config>
__global__ void __launch_bounds__(1024) residual(const __grid_constant__ ResidualArguments args) {
  __shared__ float warps[2][32];
  const Epilogue& epilogue = args.epilogue;
  const int row = blockIdx.x, first = 2 * threadIdx.x, stride = 4 * blockDim.x;
  if (const int at = 32 * threadIdx.x; at < epilogue.features) {
    const float* const vectors[] = {epilogue.vector, epilogue.bias, args.norm_weight};
#pragma unroll
    for (const float* vector : vectors) {
      if (vector && !row) prefetch_to_l2(reinterpret_cast<const char*>(vector + at));
    }
  }
  wait_then_release();

  const int lane = threadIdx.x % 32;
  float share = lane < args.terms, scale = 1;
  if (args.shares && lane < args.terms) share = __ldcg(args.shares + row * args.terms + lane);
  if (args.norm_weight) {
    float squares = 0;
    for (int base = 0; base < epilogue.features; base += stride) {
      const Pairs pairs = {base + first, epilogue.features};
      float2 sums[2] = {};
      mix(args, row, pairs, share, sums);
      pairs.each([&](int i, int) { squares += sums[i].x * sums[i].x + sums[i].y * sums[i].y; });
    }
    scale = rsqrtf(sum_block(squares, warps[0]) / epilogue.features + epilogue.epsilon);
  }
  float squares = 0;
  for (int base = 0; base < epilogue.features; base += stride) {
    const Pairs pairs = {base + first, epilogue.features};
    Pair<typename Config::Element, kAdd> held[2];
    pairs.each([&](int i, int own) { held[i].template fetch<false>(epilogue, row, own); });
    float2 sums[2] = {};
    mix(args, row, pairs, share, sums);
    pairs.each([&](int i, int own) {
      held[i].fetch_bias(epilogue, own);  // which few have, and `mix` has no registers for
      const float2 weight = args.norm_weight ? load_pair(args.norm_weight + own) : float2{1, 1};
      const float2 normed = {sums[i].x * scale * weight.x, sums[i].y * scale * weight.y};
      const float2 value = held[i].scaled(normed, 1);
      held[i].store(epilogue, row, own, value);
      squares += value.x * value.x + value.y * value.y;
    });
  }
  // All of it goes in part 0, since later writers replace only the parts that they use.
  squares = sum_block(squares, warps[1]);
  if (threadIdx.x < kSquareParts) {
    epilogue.squares[row * kSquareParts + threadIdx.x] = threadIdx.x ? 0 : squares;
  }
}

}  // namespace stepgraph
