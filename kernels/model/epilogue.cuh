// A projection's epilogue, for two adjacent features of one row at a time. Weights are stored
// so that a gate lies beside its up feature, and a query or key feature beside its RoPE partner.
//
// RMSNorm has no pass of its own. Whoever writes the residual also writes it times the next norm's
// weight, which is the next GEMV's input, and its sum of squares in parts. That GEMV scales its
// sums by the inverse root mean square.
#pragma once

#include "../common/numeric.cuh"
#include "../common/pdl.cuh"

namespace stepgraph {

// Stores float32; applies bias, head norm and RoPE; takes SwiGLU; adds to the residual; or takes
// GeGLU.
enum EpilogueKind { kStore, kRotate, kActivate, kAdd, kGelu };

constexpr bool is_gated(int kind) { return kind == kActivate || kind == kGelu; }

constexpr int kSquareParts = 128;  // a float4 for each lane. Unused parts hold 0

struct Epilogue {
  char* out;            // [row][pitch], float32 for kStore
  float* residual;      // kAdd: [row][features]
  float* squares;       // [row][kSquareParts]: kAdd writes them, the others read them if given
  const float* vector;  // [features]: kAdd's weight, or kRotate's optional bias
  const float* bias;    // [features]: kAdd's optional one
  const float* head_norm_weights;  // kRotate: [rotated], if heads are normalised
  const float2* cos_sin;           // kRotate: [row][head_dim / 2], cosine and sine
  int features;
  int pitch;
  int head_dim;
  int rotated;  // features of queries and keys
  int hidden;
  float epsilon;
};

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
inline float4 load_squares(const Epilogue& epilogue, int row) {
  if (!epilogue.squares) return {};
  return __ldcg(reinterpret_cast<const float4*>(epilogue.squares + row * kSquareParts) +
                threadIdx.x % 32);
}

inline float row_scale(const Epilogue& epilogue, float4 parts) {
  const float total = sum_lanes(parts.x + parts.y + parts.z + parts.w);
  return epilogue.squares ? rsqrtf(total / epilogue.hidden + epilogue.epsilon) : 1;
}

template <class T, int kEpilogue>
struct Pair {
  float2 vector = {}, other = {1, 0}, bias = {};

  // Only starts the loads.
  template <bool kWithBias = true>
  void fetch(const Epilogue& epilogue, int row, int feature) {
    if constexpr (kEpilogue == kAdd) {
      vector = load_pair(epilogue.vector + feature);
      other = load_pair(epilogue.residual + row * epilogue.features + feature);
      if constexpr (kWithBias) fetch_bias(epilogue, feature);
    } else if constexpr (kEpilogue == kRotate) {
      if (epilogue.vector) vector = load_pair(epilogue.vector + feature);
      if (feature < epilogue.rotated) {
        other = load_pair(epilogue.cos_sin +
                          (row * epilogue.head_dim + feature % epilogue.head_dim) / 2);
      }
    }
  }

  void fetch_bias(const Epilogue& epilogue, int feature) {
    if (epilogue.bias) bias = load_pair(epilogue.bias + feature);
  }

  float2 scaled(float2 sums, float scale) const {
    if constexpr (kEpilogue == kAdd) return {sums.x + bias.x + other.x, sums.y + bias.y + other.y};
    return {sums.x * scale + vector.x, sums.y * scale + vector.y};
  }

  // From what `scaled` gave to what `out` takes, which for a gate is one number.
  float2 finished(float2 value) const {
    if constexpr (kEpilogue == kRotate) {
      return {value.x * other.x - value.y * other.y, value.y * other.x + value.x * other.y};
    } else if constexpr (kEpilogue == kActivate) {
      return {__fdividef(value.x, 1 + __expf(-value.x)) * value.y, 0};
    } else if constexpr (kEpilogue == kGelu) {
      // (1 + tanh(u)) / 2 is the sigmoid of 2u.
      const float twice = 1.5957691216f * value.x * (1 + 0.044715f * value.x * value.x);
      return {__fdividef(value.x, 1 + __expf(-twice)) * value.y, 0};
    } else {
      return {value.x * vector.x, value.y * vector.y};
    }
  }

  // Takes what `scaled` gave.
  void store(const Epilogue& epilogue, int row, int feature, float2 value) const {
    T* const out = reinterpret_cast<T*>(epilogue.out) + row * epilogue.pitch;
    if constexpr (kEpilogue == kStore) {
      float* const wide = reinterpret_cast<float*>(epilogue.out) + row * epilogue.pitch + feature;
      store_pair(wide, {value.x, feature + 1 < epilogue.features ? value.y : minus_infinity()});
    } else if constexpr (is_gated(kEpilogue)) {
      out[feature / 2] = T(finished(value).x);
    } else {
      if constexpr (kEpilogue == kAdd) {
        store_pair(epilogue.residual + row * epilogue.features + feature, value);
      }
      store_pair(out + feature, finished(value));
    }
  }
};

}  // namespace stepgraph
