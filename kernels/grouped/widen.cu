// Writes a small matrix (formats.cuh) in the activations' type, for cuBLASLt's GEMM. Grid:
// features, a block for each.
#include "../common/pdl.cuh"
#include "formats.cuh"

namespace stepgraph {

struct WidenArguments {
  const char* weights;  // as in product.cu, for one expert
  const char* scales;
  char* out;  // [feature][depth]
  int features;
  int depth;
  int group_shift;
  int scale_pitch;
};

template <class Config>
__global__ void __launch_bounds__(Config::kThreads)
    widen(const __grid_constant__ WidenArguments args) {
  using T = typename Config::Element;
  using Format = Weights<Config::kFormat, T>;
  const long long first = 1ll * blockIdx.x * args.depth;
  const char* __restrict__ const weights = args.weights + first * Format::kBits / 8;
  const char* __restrict__ const scales = args.scales + blockIdx.x * Format::kScaleBytes;
  Eight<T>* __restrict__ const out = reinterpret_cast<Eight<T>*>(args.out) + first / 8;
  const long long group_bytes = 1ll * args.scale_pitch * Format::kScaleBytes;
  wait_then_release();
#pragma unroll 4
  for (unsigned at = threadIdx.x; at < args.depth / 8; at += Config::kThreads) {
    const Format format(scales + (8 * at >> args.group_shift) * group_bytes);
    const auto wide = raised<Format::kShortfall>(format.widen(weights + at * Format::kBits));
    Eight<T> scaled;
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      const float low = wide[i] * format.scale(), high = wide[i + 1] * format.scale();
      if constexpr (kSame<T, float>) {
        scaled.values[i] = low, scaled.values[i + 1] = high;
      } else {
        scaled.pairs[i / 2] = pack<T>(low, high);
      }
    }
    out[at] = scaled;
  }
}

}  // namespace stepgraph
