// Starts each row's residual from its token, as a kAdd epilogue would (epilogue.cuh), and works out
// its RoPE angles for all layers. Grid: rows, of 32 warps each. It must be launched without PDL.
#include "epilogue.cuh"

namespace stepgraph {

struct EmbedArguments {
  const char* table;  // [vocabulary][features]
  const int* tokens;
  const int* lengths;        // the token's position plus 1
  const float* frequencies;  // [head_dim / 2], in radians a token
  float2* cos_sin;
  Epilogue epilogue;
  int rows;
  int vocabulary;
  float scale;  // with Config::kScaled
};

template <class Config>
__global__ void __launch_bounds__(1024) embed(const __grid_constant__ EmbedArguments args) {
  using T = typename Config::Element;
  const Epilogue& epilogue = args.epilogue;
  release_next();
  const int row = blockIdx.x, token = min(max(args.tokens[row], 0), args.vocabulary - 1);
  if (threadIdx.x < epilogue.head_dim / 2) {
    // The angle is rounded to float32, as it was in training, but reduced without further error.
    const float angle = (args.lengths[row] - 1) * args.frequencies[threadIdx.x];
    const double circles = angle * 0.15915494309189535;
    float2 pair;
    sincospif(2 * (circles - rint(circles)), &pair.y, &pair.x);
    args.cos_sin[row * epilogue.head_dim / 2 + threadIdx.x] = pair;
  }
  const T* source = reinterpret_cast<const T*>(args.table) + 1ll * token * epilogue.features;
  float squares = 0;
  for (int feature = 2 * threadIdx.x; feature < epilogue.features; feature += 2 * blockDim.x) {
    float2 value = {float(source[feature]), float(source[feature + 1])};
    if constexpr (Config::kScaled) value = {value.x * args.scale, value.y * args.scale};
    Pair<T, kAdd>{load_pair(epilogue.vector + feature)}.store(epilogue, row, feature, value);
    squares += value.x * value.x + value.y * value.y;
  }
  // All of it goes in part 0, since later writers replace only the parts that they use.
  __shared__ float warps[32];
  squares = sum_lanes(squares);
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = squares;
  __syncthreads();
  if (threadIdx.x >= kSquareParts) return;
  squares = sum_lanes(warps[threadIdx.x % 32]);
  epilogue.squares[row * kSquareParts + threadIdx.x] = threadIdx.x ? 0 : squares;
}

}  // namespace stepgraph
