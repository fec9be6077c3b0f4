// An epilogue (epilogue.cuh) on its own, for sums that are already in memory: a GEMM's, and those
// of heads that are normalised, which one block of gemv.cu does not hold whole. Grid: (rows, blocks
// of spans). A warp owns kSpans spans of a row, each a normalised head or else 256 features, and a
// lane owns 8 adjacent features of each. `out` may be `sums`.
#include "epilogue.cuh"

namespace stepgraph {

struct EpilogueArguments {
  const char* sums;  // [row][features]
  Epilogue epilogue;
  int rows;
  int span;  // in features: a multiple of 8, up to 256
};

using Run = float2[4];  // a lane's 8 features

inline void load_run(const float* source, Run& run) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float4 four = __ldcg(reinterpret_cast<const float4*>(source) + i);
    run[2 * i] = {four.x, four.y}, run[2 * i + 1] = {four.z, four.w};
  }
}

inline void load_run(const Bfloat16* source, Run& run) {
  const uint4 bits = __ldcg(reinterpret_cast<const uint4*>(source));
  const auto widen = [](unsigned two) {
    return float2{__uint_as_float(two << 16), __uint_as_float(two & 0xffff0000)};
  };
  run[0] = widen(bits.x), run[1] = widen(bits.y), run[2] = widen(bits.z), run[3] = widen(bits.w);
}

template <class T>
void store_four(T* target, float4 four) {
  if constexpr (kSame<T, float>) {
    *reinterpret_cast<float4*>(target) = four;
  } else {
    *reinterpret_cast<uint2*>(target) = {pack<T>(four.x, four.y), pack<T>(four.z, four.w)};
  }
}

template <class T>
void store_run(T* target, const Run& run) {
  if constexpr (kSame<T, float>) {
    store_four(target, {run[0].x, run[0].y, run[1].x, run[1].y});
    store_four(target + 4, {run[2].x, run[2].y, run[3].x, run[3].y});
  } else {
    const auto two = [&](int i) { return pack<T>(run[i].x, run[i].y); };
    *reinterpret_cast<uint4*>(target) = {two(0), two(1), two(2), two(3)};
  }
}

// A lane's part of one span. A lane past the span's end holds zeros, and stores nothing.
template <class Config>
struct SpanPart {
  using T = typename Config::Element;
  static constexpr int kEpilogue = Config::kEpilogue;

  Run values = {}, vector = {}, other = {};
  int feature;
  bool inside;

  // Only starts the loads.
  void fetch(const EpilogueArguments& args, int row, int span) {
    const Epilogue& epilogue = args.epilogue;
    const int offset = 8 * (threadIdx.x % 32);
    feature = span * args.span + offset;
    inside = offset < args.span && feature < epilogue.features;
    if (!inside) return;
    const long long at = 1ll * row * epilogue.features + feature;
    load_run(reinterpret_cast<const typename Config::Sum*>(args.sums) + at, values);
    if (!is_gated(kEpilogue) && epilogue.vector) load_run(epilogue.vector + feature, vector);
    if (kEpilogue == kAdd) load_run(epilogue.residual + at, other);
    if (kEpilogue == kRotate && feature < epilogue.rotated) {
      const float* angles = reinterpret_cast<const float*>(epilogue.cos_sin);
      load_run(angles + row * epilogue.head_dim + feature % epilogue.head_dim, other);
    }
  }

  // For the whole warp.
  void store(const EpilogueArguments& args, int row, int span, float scale) {
    const Epilogue& epilogue = args.epilogue;
    const bool turned = kEpilogue == kRotate && feature < epilogue.rotated;
    Pair<T, kEpilogue> pairs[4];
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      pairs[i].vector = vector[i];
      if (kEpilogue == kAdd && inside) pairs[i].fetch_bias(epilogue, feature + 2 * i);
      if (kEpilogue == kAdd || turned) pairs[i].other = other[i];
      values[i] = pairs[i].scaled(values[i], scale);
      squares += values[i].x * values[i].x + values[i].y * values[i].y;
    }
    const bool normalised = kEpilogue == kRotate && epilogue.head_norm_weights;
    if (kEpilogue == kAdd || normalised) squares = sum_lanes(squares);
    if (!inside) return;
    if (normalised && turned) normalise(epilogue, rsqrtf(squares / args.span + epilogue.epsilon));
    if constexpr (kEpilogue == kAdd) {
      store_run(epilogue.residual + 1ll * row * epilogue.features + feature, values);
      if (threadIdx.x % 32 == 0) epilogue.squares[row * kSquareParts + span] = squares;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = pairs[i].finished(values[i]);
    T* const out = reinterpret_cast<T*>(epilogue.out) + 1ll * row * epilogue.pitch;
    if constexpr (is_gated(kEpilogue)) {
      store_four(out + feature / 2, {values[0].x, values[1].x, values[2].x, values[3].x});
    } else {
      store_run(out + feature, values);
    }
  }

  void normalise(const Epilogue& epilogue, float scale) {
    Run weights;
    load_run(epilogue.head_norm_weights + feature, weights);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      values[i] = {values[i].x * scale * weights[i].x, values[i].y * scale * weights[i].y};
    }
  }
};

template <class Config>
__global__ void __launch_bounds__(32 * Config::kWarps)
    finish(const __grid_constant__ EpilogueArguments args) {
  static_assert(Config::kEpilogue != kStore);
  const Epilogue& epilogue = args.epilogue;
  const int row = blockIdx.x;
  const int first = (blockIdx.y * Config::kWarps + threadIdx.x / 32) * Config::kSpans;
  wait_then_release();
  if (first * args.span >= epilogue.features) return;

  SpanPart<Config> parts[Config::kSpans];
#pragma unroll
  for (int i = 0; i < Config::kSpans; ++i) parts[i].fetch(args, row, first + i);
  const float scale =
      Config::kEpilogue == kAdd ? 1 : row_scale(epilogue, load_squares(epilogue, row));
#pragma unroll
  for (int i = 0; i < Config::kSpans; ++i) parts[i].store(args, row, first + i, scale);
}

}  // namespace stepgraph
