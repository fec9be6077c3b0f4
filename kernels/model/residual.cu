// A kAdd epilogue (epilogue.cuh) that needs a row whole: it mixes the results of the row's experts
// in the order of their rank, or adds a bias, or normalises the sums first. Grid: rows.
#include "epilogue.cuh"

namespace stepgraph {

struct ResidualArguments {
  const float* sums;    // [row][terms][features]
  const float* shares;  // [row][terms], or null for 1. A term whose share is 0 may hold anything
  const float* bias;    // [features], or null
  const float* norm_weight;  // [features], or null
  Epilogue epilogue;
  int rows;
  int terms;
};

inline float2 mixed(const ResidualArguments& args, int row, int feature) {
  float2 total = {0, 0};
  if (args.bias) total = load_pair(args.bias + feature);
#pragma unroll 8
  for (int term = row * args.terms; term < (row + 1) * args.terms; ++term) {
    const float share = args.shares ? __ldcg(args.shares + term) : 1;
    const float2 sums = load_pair(args.sums + 1ll * term * args.epilogue.features + feature);
    total.x = fmaf(share, share == 0 ? 0 : sums.x, total.x);
    total.y = fmaf(share, share == 0 ? 0 : sums.y, total.y);
  }
  return total;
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
  const int row = blockIdx.x, first = 2 * threadIdx.x, stride = 2 * blockDim.x;
  wait_then_release();

  float scale = 1;
  if (args.norm_weight) {
    float squares = 0;
    for (int feature = first; feature < epilogue.features; feature += stride) {
      const float2 sums = mixed(args, row, feature);
      squares += sums.x * sums.x + sums.y * sums.y;
    }
    scale = rsqrtf(sum_block(squares, warps[0]) / epilogue.features + epilogue.epsilon);
  }
  float squares = 0;
  for (int feature = first; feature < epilogue.features; feature += stride) {
    Pair<typename Config::Element, kAdd> pair;
    pair.fetch(epilogue, row, feature);
    float2 weight = {1, 1};
    if (args.norm_weight) weight = load_pair(args.norm_weight + feature);
    const float2 sums = mixed(args, row, feature);
    const float2 value = pair.scaled({sums.x * scale * weight.x, sums.y * scale * weight.y}, 1);
    pair.store(epilogue, row, feature, value);
    squares += value.x * value.x + value.y * value.y;
  }
  // All of it goes in part 0, since later writers replace only the parts that they use.
  squares = sum_block(squares, warps[1]);
  if (threadIdx.x < kSquareParts) {
    epilogue.squares[row * kSquareParts + threadIdx.x] = threadIdx.x ? 0 : squares;
  }
}

}  // namespace stepgraph
