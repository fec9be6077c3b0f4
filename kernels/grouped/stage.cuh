// One stage of product.cu's ring, and a warp's sums over it.
//
// Features fill the M axis of mma.m16n8k16 and rows its N axis. A step is 32 of the depth, of which
// lane 4g + t takes elements 8t to 8t + 7 of both operands. That is not the MMA's own order, but a
// sum needs only that both agree, and so the weights need no shuffle and no other layout.
#pragma once

#include "../common/mma.cuh"
#include "formats.cuh"

namespace stepgraph {

// Lines of kDepth elements, swizzled so that one step of adjacent lines covers all the banks.
template <int kBits, int kDepth>
struct Lines {
  static constexpr int kBytes = kDepth * kBits / 8, kChunks = kBytes / 16, kStepBytes = 4 * kBits;
  static constexpr int kSpan = kBytes < 128 ? kBytes : 128;

  static int offset(unsigned line, unsigned byte) {
    return line * kBytes + (byte ^ (line / (128 / kSpan) * kStepBytes % kSpan));
  }
  static int element(unsigned line, unsigned index) { return offset(line, index * kBits / 8); }
};

// A stage has a line for each feature, a line for each row, and each feature's scale for each run.
template <class Config>
struct GroupedShape : Config {
  using T = typename Config::Element;
  using Format = Weights<Config::kFormat, T>;
  static constexpr int kThreads = 32 * Config::kWarps;
  static constexpr int kWarpFeatures = 16 * Config::kWarpTiles;
  static constexpr int kSliceWarps = Config::kFeatures / kWarpFeatures;
  static constexpr int kSlices = Config::kWarps / kSliceWarps;
  static constexpr int kDepth = kSlices * Config::kSliceDepth;
  static constexpr int kRowTiles = ceil_div(Config::kRows, 8);
  using WeightLines = Lines<Format::kBits, kDepth>;
  using InputLines = Lines<8 * sizeof(T), kDepth>;
  static constexpr int kRunBytes = Config::kFeatures * Format::kScaleBytes;
  static constexpr int kInputsAt = Config::kFeatures * WeightLines::kBytes;
  static constexpr int kScalesAt = kInputsAt + Config::kRows * InputLines::kBytes;
  static constexpr int kStageBytes = kScalesAt + kDepth / Config::kRun * kRunBytes;
  static_assert(kStageBytes == Config::kReservedBytes);

  // Padded, so that the elements of a fragment fall in different banks.
  using Slices = float[kSlices][Config::kRows][Config::kFeatures + 4];
  // Whether no thread has more than one pair of sums to finish. Only then are there several passes.
  static constexpr bool kFewPairs = Config::kRows * Config::kFeatures <= 2 * kThreads;
  static_assert(sizeof(Slices) <= (kFewPairs ? 1 : Config::kStages) * kStageBytes);
};

// Tensor cores would round float32 operands.
template <class Wide>
float dot_exactly(const Wide& weights, const Eight<float>& inputs) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) sum = fmaf(weights[i], inputs[i], sum);
  return sum_lanes<4>(sum);
}

// held[m][n][i] is feature 16m + g + 8 * (i / 2) of the warp's, and row 8n + 2t + i % 2.
template <class S>
struct GroupedSums {
  using Wide = typename S::Format::Wide;
  static constexpr int kSteps = S::kRun / 32, kHalves = 2 * S::kWarpTiles;
  // With one tile of rows, the inputs are fewer than the weights. Then they make up part of the
  // weights' shortfall, and the scale the rest. That is exact for inputs from 2^-40 to 2^63.
  static constexpr int kShortfall = S::Format::kShortfall;
  static constexpr bool kDefers = kShortfall && S::kRowTiles == 1 && kSame<typename S::T, Bfloat16>;
  static constexpr int kOnInputs = kDefers ? 64 : 0, kOnWeights = kDefers ? 0 : kShortfall;
  static constexpr float kOnSums = 1ull << (kShortfall - kOnInputs - kOnWeights);
  const unsigned g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const unsigned first = threadIdx.x / 32 % S::kSliceWarps * S::kWarpFeatures + g;
  const unsigned slice = threadIdx.x / 32 / S::kSliceWarps;
  float held[S::kWarpTiles][S::kRowTiles][4] = {};

  // `left` is the depth from this stage's start.
  void add(const char* stage, int left) {
    if (int(slice) * S::kSliceDepth >= left) return;
#pragma unroll
    for (int i = 0; i < S::kSliceDepth; i += S::kRun) add_run(stage, slice * S::kSliceDepth + i);
  }

  // A run has one scale for each feature.
  void add_run(const char* stage, unsigned start) {
    Wide weights[kSteps][kHalves];
    float scales[kHalves];
#pragma unroll
    for (int h = 0; h < kHalves; ++h) {
      const unsigned feature = first + 8 * h;
      const typename S::Format format(stage + S::kScalesAt + start / S::kRun * S::kRunBytes +
                                      feature * S::Format::kScaleBytes);
      scales[h] = format.scale();
#pragma unroll
      for (int s = 0; s < kSteps; ++s) {
        const char* const own = stage + S::WeightLines::element(feature, start + 32 * s + 8 * t);
        weights[s][h] = raised<kOnWeights>(format.widen(own));
      }
    }
#pragma unroll
    for (int n = 0; n < S::kRowTiles; ++n) {
      constexpr bool kScaled = S::kFormat != kPlain;
      float run[S::kWarpTiles][4] = {};
#pragma unroll
      for (int m = 0; m < S::kWarpTiles; ++m) {
#pragma unroll
        for (int s = 0; s < kSteps; ++s) {
          add_step(kScaled ? run[m] : held[m][n], weights[s] + 2 * m, stage, n, start + 32 * s);
        }
      }
#pragma unroll
      for (int j = 0; j < (kScaled ? 4 * S::kWarpTiles : 0); ++j) {
        held[j / 4][n][j % 4] = fmaf(run[j / 4][j % 4], scales[j / 2], held[j / 4][n][j % 4]);
      }
    }
  }

  void add_step(float* sums, const Wide* halves, const char* stage, int n, unsigned start) const {
    // Rows past the last repeat it, and are never stored.
    const auto inputs = [&](int row) {
      const int at = S::InputLines::element(min(row, S::kRows - 1), start + 8 * t);
      return *reinterpret_cast<const Eight<typename S::T>*>(stage + S::kInputsAt + at);
    };
    if constexpr (kSame<typename S::T, float>) {
#pragma unroll 1
      for (int pair = 0; pair < 4; ++pair) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float sum = dot_exactly(halves[i / 2], inputs(8 * n + 2 * pair + i % 2));
          if (pair == t) sums[i] += sum;
        }
      }
    } else {
      const Eight<Bfloat16> b = raised<kOnInputs>(inputs(8 * n + g));
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        const unsigned a[] = {halves[0].pairs[i], halves[1].pairs[i], halves[0].pairs[i + 1],
                              halves[1].pairs[i + 1]};
        mma_m16n8k16<Bfloat16>(sums, a, b.pairs[i], b.pairs[i + 1]);
      }
    }
  }

  void store(typename S::Slices& slices) const {
#pragma unroll
    for (int j = 0; j < 4 * S::kRowTiles * S::kWarpTiles; ++j) {
      const int m = j / 4 / S::kRowTiles, n = j / 4 % S::kRowTiles, i = j % 4;
      const int row = 8 * n + 2 * t + i % 2;
      if (row < S::kRows)
        slices[slice][row][first + 16 * m + 8 * (i / 2)] = held[m][n][i] * kOnSums;
    }
  }
};

}  // namespace stepgraph
