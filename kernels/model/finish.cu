// An ending (ending.cuh) on its own, for sums that are already in memory: a prompt's, and those of
// heads that are normalised, which one block of product.cu does not hold whole.
// Grid: (rows, blocks of spans). A warp owns one span of a row: a head, or a part of the squares.
#include "ending.cuh"

namespace stepgraph {

struct FinishArguments {
  const float* sums;  // [row][features]
  Ending ending;
  int rows;
  int span;  // in features, at most 64 * kPairs
};

template <class Config>
__global__ void __launch_bounds__(32 * Config::kWarps)
    finish(const __grid_constant__ FinishArguments args) {
  const Ending& ending = args.ending;
  const int row = blockIdx.x, span = blockIdx.y * Config::kWarps + threadIdx.x / 32;
  const int first = span * args.span, stop = min(first + args.span, ending.features);
  const auto each = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < Config::kPairs; ++i) {
      const int feature = first + 64 * i + 2 * (threadIdx.x % 32);
      if (feature < stop) visit(i, feature);
    }
  };
  wait_then_release();
  if (first >= stop) return;

  Pair<typename Config::Element, Config::kThen> pairs[Config::kPairs];
  float2 values[Config::kPairs] = {}, gains[Config::kPairs] = {};
  const bool normalised = Config::kThen == kRotate && ending.head_gains && first < ending.rotated;
  each([&](int i, int feature) {
    pairs[i].fetch(ending, row, feature);
    values[i] = load_pair(args.sums + 1ll * row * ending.features + feature);
    if (normalised) gains[i] = load_pair(ending.head_gains + feature);
  });
  const float scale = Config::kThen == kAdd ? 1 : row_scale(ending, load_squares(ending, row));
  float squares = 0;
  each([&](int i, int) {
    values[i] = pairs[i].scaled(values[i], scale);
    squares += values[i].x * values[i].x + values[i].y * values[i].y;
  });
  squares = sum_lanes(squares);
  const float head_scale = rsqrtf(squares / args.span + ending.epsilon);
  each([&](int i, int feature) {
    float2 value = values[i];
    if (normalised) value = {value.x * head_scale * gains[i].x, value.y * head_scale * gains[i].y};
    pairs[i].store(ending, row, feature, value);
  });
  if (Config::kThen == kAdd && threadIdx.x % 32 == 0) {
    ending.squares[row * kSquareParts + span] = squares;
  }
}

}  // namespace stepgraph
