// What becomes of a product's sums, two adjacent features of one row at a time. Weights are stored
// so that a gate lies beside its up feature, and a query or key feature beside its RoPE partner.
//
// RMSNorm has no pass of its own. Whoever writes the residual also writes it times the next norm's
// gain, which is the next product's input, and its sum of squares in parts. That product scales its
// sums by the inverse root mean square.
#pragma once

#include "../edges.cuh"
#include "../numeric.cuh"

namespace stepgraph {

// In the order of Then in ending.py.
enum Then { kStore, kRotate, kActivate, kAdd };

constexpr int kSquareParts = 128;  // a float4 for each lane. Unused parts hold 0

struct Ending {
  char* out;                // [row][pitch], float32 for kStore
  float* residual;          // kAdd: [row][features]
  float* squares;           // [row][kSquareParts]: kAdd writes them, the others read them if given
  const float* vector;      // [features]: kAdd's gain, or kRotate's optional bias
  const float* head_gains;  // kRotate: [rotated], if heads are normalised
  const float2* turns;      // kRotate: [row][head_dim / 2], cosine and sine
  int features;
  int pitch;
  int head_dim;
  int rotated;  // features of queries and keys
  int hidden;
  float epsilon;
};

template <int kLanes = 32>
float sum_lanes(float value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

template <class T>
void store_pair(T* target, float2 pair) {
  if constexpr (kSame<T, float>) {
    *reinterpret_cast<float2*>(target) = pair;
  } else {
    *reinterpret_cast<unsigned*>(target) = pack<T>(pair.x, pair.y);
  }
}

inline float2 load_pair(const void* source) { return __ldcg(static_cast<const float2*>(source)); }

// A warp's two steps to a row's scale, apart so that the loads of several rows overlap.
inline float4 load_squares(const Ending& ending, int row) {
  if (!ending.squares) return {};
  return __ldcg(reinterpret_cast<const float4*>(ending.squares + row * kSquareParts) +
                threadIdx.x % 32);
}

inline float row_scale(const Ending& ending, float4 parts) {
  const float total = sum_lanes(parts.x + parts.y + parts.z + parts.w);
  return ending.squares ? rsqrtf(total / ending.hidden + ending.epsilon) : 1;
}

template <class T, int kThen>
struct Pair {
  float2 vector = {}, other = {1, 0};

  // Only starts the loads.
  void fetch(const Ending& ending, int row, int feature) {
    if constexpr (kThen == kAdd) {
      vector = load_pair(ending.vector + feature);
      other = load_pair(ending.residual + row * ending.features + feature);
    } else if constexpr (kThen == kRotate) {
      if (ending.vector) vector = load_pair(ending.vector + feature);
      if (feature < ending.rotated) {
        other = load_pair(ending.turns + (row * ending.head_dim + feature % ending.head_dim) / 2);
      }
    }
  }

  float2 scaled(float2 sums, float scale) const {
    if constexpr (kThen == kAdd) return {sums.x + other.x, sums.y + other.y};
    return {sums.x * scale + vector.x, sums.y * scale + vector.y};
  }

  // Takes what `scaled` gave.
  void store(const Ending& ending, int row, int feature, float2 value) const {
    T* const out = reinterpret_cast<T*>(ending.out) + row * ending.pitch;
    if constexpr (kThen == kStore) {
      float* const wide = reinterpret_cast<float*>(ending.out) + row * ending.pitch + feature;
      store_pair(wide, {value.x, feature + 1 < ending.features ? value.y : minus_infinity()});
    } else if constexpr (kThen == kRotate) {
      store_pair(out + feature,
                 {value.x * other.x - value.y * other.y, value.y * other.x + value.x * other.y});
    } else if constexpr (kThen == kActivate) {
      out[feature / 2] = T(__fdividef(value.x, 1 + __expf(-value.x)) * value.y);
    } else {
      store_pair(ending.residual + row * ending.features + feature, value);
      store_pair(out + feature, {value.x * vector.x, value.y * vector.y});
    }
  }
};

}  // namespace stepgraph
