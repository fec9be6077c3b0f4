// The mergeable softmax state, and how one becomes a result. Scores are in base-2 units.
//
// Products and sums are spelt out, because the compiler may fuse plain ones in one copy of the code
// and not in another. A query's bits would then depend on its place in a tile.
#pragma once

#include "../common/numeric.cuh"

namespace stepgraph {

// The "maximum" that is subtracted from scores whose weights will be rounded to `Operand`. fp16 has
// no small numbers, so its weights go up to 2^15, not 1. Rounding up keeps them within that.
template <class Operand>
float shifted_max(float highest) {
  return kSame<Operand, Float16> ? __fadd_ru(highest, -15) : highest;
}

// Returns `saved * weight + recent`, and leaves in `recent` what that sum lost to rounding (Kahan).
// For the reason, see flush_keys in softmax.py.
inline float flushed(float saved, float weight, float& recent) {
  const float sum = fmaf(saved, weight, recent);
  recent = __fsub_rn(recent, fmaf(-saved, weight, sum));
  return sum;
}

// Four columns of one query's attention to some of its keys. With none, `sum` is 0.
struct SoftmaxState {
  float max = kLowest;  // finite, so that differences are never NaN
  float sum = 0;        // of exp2(score - max)
  float4 value = {};    // weighted by the same, not yet divided by `sum`

  // `other` must have no larger maximum.
  void add(const SoftmaxState& other) {
    const float weight = power_of_two(other.max - max);
    sum = fmaf(weight, other.sum, sum);
    value.x = fmaf(weight, other.value.x, value.x);
    value.y = fmaf(weight, other.value.y, value.y);
    value.z = fmaf(weight, other.value.z, value.z);
    value.w = fmaf(weight, other.value.w, value.w);
  }

  // `saved` must have no larger maximum.
  void flush_to(SoftmaxState& saved) {
    const float weight = power_of_two(saved.max - max);
    const float4 old = saved.value;
    saved = {max,
             flushed(saved.sum, weight, sum),
             {flushed(old.x, weight, value.x), flushed(old.y, weight, value.y),
              flushed(old.z, weight, value.z), flushed(old.w, weight, value.w)}};
  }

  void scale_value(float factor) {
    value = {value.x * factor, value.y * factor, value.z * factor, value.w * factor};
  }

  void update_max(float higher) {
    const float weight = power_of_two(max - higher);
    max = higher;
    sum = __fmul_rn(sum, weight);
    scale_value(weight);
  }

  // Adds the sink and divides, which leaves `value` the result.
  void finalize(float sink) {
    update_max(fmaxf(max, sink));
    sum += sink == max ? 1 : power_of_two(sink - max);  // the sink may be infinite
    scale_value(sum == 0 ? 0 : __fdividef(1, sum));
  }

  float lse() const { return kLn2 * (max + __log2f(sum)); }

  template <int kCount>
  void merge(const SoftmaxState (&others)[kCount]) {
    float highest = max;
#pragma unroll
    for (const SoftmaxState& other : others) highest = fmaxf(highest, other.max);
    update_max(highest);
#pragma unroll
    for (const SoftmaxState& other : others) add(other);
  }
};

// Where a call's results go.
struct Results {
  TensorView out;
  TensorView lse;    // optional
  VectorView sinks;  // -inf for none
  int packed;        // whether `out` can be written four elements at a time
};

// Float32 states of the rows that were split, in the workspace.
struct Partials {
  float4* values;  // [slot, query token, query head, value_dim / 4]
  float2* stats;   // [slot, query token, query head]: max and sum
};

inline float load_sink(const Results& results, int head) {
  return __fmul_rn(kLog2E, load_number(results.sinks, head));
}

// `packed` says that the four elements are adjacent and aligned.
template <class Out>
void store_four(char* first, long long stride, const float4& value, bool packed) {
  if (!packed) {
    const float values[] = {value.x, value.y, value.z, value.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) *reinterpret_cast<Out*>(first + i * stride) = Out(values[i]);
  } else if constexpr (kSame<Out, float>) {
    *reinterpret_cast<float4*>(first) = value;
  } else {
    *reinterpret_cast<uint2*>(first) = {pack<Out>(value.x, value.y), pack<Out>(value.z, value.w)};
  }
}

// Where four columns of one query's result go.
template <class Out>
class Destination {
 public:
  Destination(const Results& results, int row, int token, int head, int column)
      : out(locate<char>(results.out, row, token, head, 4 * column)),
        lse(results.lse.data && column == 0 ? locate<float>(results.lse, row, token, head)
                                            : nullptr) {}

  void next_head(const Results& results) {
    out += results.out.head;
    if (lse) lse += results.lse.head / 4;
  }

  void finish(SoftmaxState state, float sink, const Results& results) const {
    state.finalize(sink);
    if (lse) *lse = state.lse();
    store_four<Out>(out, results.out.element, state.value, results.packed);
  }

 private:
  char* out;
  float* lse;
};

}  // namespace stepgraph
