// Attention in float64, straight from its definition, to check timed results against. It shares
// no code with the product. Grid: (rows x query tokens x query heads, layers).
//
// A block makes one head's output. Its warps stride over the keys, and a warp's lanes take
// elements. No maximum is subtracted: exp overflows float64 at 709, far above any score of normal
// data.

namespace stepgraph {

// [layer, page or row, token, head, chunk, element in the chunk]
struct Operand {
  const char* data;
  long long strides[6];  // bytes
  int chunk;             // elements
};

struct ReferenceArguments {
  Operand q;
  Operand keys;
  Operand values;
  Operand key_scales;  // null, or float32 for each token, or E4M3 for each 16 elements of E2M1
  Operand value_scales;
  Operand new_k;  // null: the cache already holds the last tokens
  Operand new_v;
  const int* table;
  const int* lengths;
  const float* sinks;   // or null
  const float* slopes;  // or null
  float* out;           // [layer, row, token, head, element]
  float soft_cap;       // 0: none
  int window;
  int layers;
  int rows;
  int tokens;
  int heads;
  int kv_heads;
  int dim;
  int value_dim;
  int pages;
  int page_size;
  int columns;
};

constexpr int kMaxHeadDim = 576;

// A finite number of any binary format. With its fields moved to where float32 has them, only the
// exponent's bias is off, which a power of two corrects. With no mantissa it is an int8.
template <int kBits, int kMantissaBits>
double number_at(const Operand& from, int layer, int row, int token, int head, int element) {
  const int shift = kBits == 4 ? element % 2 * 4 : 0;
  if (kBits == 4) element /= 2;
  const char* address = from.data + layer * from.strides[0] + row * from.strides[1] +
                        token * from.strides[2] + head * from.strides[3] +
                        element / from.chunk * from.strides[4] +
                        element % from.chunk * from.strides[5];
  if constexpr (kMantissaBits == 0) return *reinterpret_cast<const signed char*>(address);
  const unsigned bits = kBits <= 8    ? *reinterpret_cast<const unsigned char*>(address) >> shift
                        : kBits == 16 ? *reinterpret_cast<const unsigned short*>(address)
                                      : *reinterpret_cast<const unsigned*>(address);
  constexpr unsigned kSign = 1u << (kBits - 1);
  constexpr unsigned kBias = (1u << (kBits - kMantissaBits - 2)) - 1;
  const float magnitude = __uint_as_float((bits & (kSign - 1)) << (23 - kMantissaBits)) *
                          __uint_as_float((127 + 127 - kBias) << 23);
  return bits & kSign ? -magnitude : magnitude;
}

template <class Config>
__global__ void __launch_bounds__(Config::kThreads)
    reference(const __grid_constant__ ReferenceArguments args) {
  const int layer = blockIdx.y, row = blockIdx.x / args.heads / args.tokens;
  const int token = blockIdx.x / args.heads % args.tokens, head = blockIdx.x % args.heads;
  const int kv_head = head / (args.heads / args.kv_heads);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int first_new = args.lengths[row] - args.tokens, position = first_new + token;

  const auto given = [&](const Operand& from, int at_token, int at_head, int element) {
    return number_at<Config::kGivenBits, Config::kGivenMantissaBits>(from, layer, row, at_token,
                                                                     at_head, element);
  };
  const auto cached = [&](const Operand& pages, const Operand& scales, const Operand& fresh,
                          int key, int element) {
    if (fresh.data && key >= first_new) return given(fresh, key - first_new, kv_head, element);
    const int page = args.table[1ll * row * args.columns + key / args.page_size];
    const int slot = key % args.page_size;
    const double stored = number_at<Config::kStoredBits, Config::kStoredMantissaBits>(
        pages, layer, page, slot, kv_head, element);
    if (!scales.data) return stored;
    return stored * (Config::kStoredBits == 4
                         ? number_at<8, 3>(scales, layer, page, slot, kv_head, element / 16)
                         : number_at<32, 23>(scales, layer, page, slot, kv_head, 0));
  };

  __shared__ double query[kMaxHeadDim], sums[kMaxHeadDim], total;
  for (int i = threadIdx.x; i < args.dim; i += Config::kThreads) {
    query[i] = given(args.q, token, head, i);
    sums[i] = 0;
  }
  if (threadIdx.x == 0) total = args.sinks ? exp(double(args.sinks[head])) : 0;
  __syncthreads();

  double own_sums[kMaxHeadDim / 32] = {}, own_total = 0;
  for (int key = max(0, position - args.window + 1) + warp; key <= position;
       key += Config::kThreads / 32) {
    double score = 0;
    for (int i = lane; i < args.dim; i += 32) {
      score += query[i] * cached(args.keys, args.key_scales, args.new_k, key, i);
    }
    for (int distance = 16; distance; distance /= 2) {
      score += __shfl_xor_sync(0xffffffff, score, distance);
    }
    score /= sqrt(double(args.dim));
    if (args.soft_cap) score = args.soft_cap * tanh(score / args.soft_cap);
    if (args.slopes) score -= double(args.slopes[head]) * (position - key);
    const double weight = exp(score);
    own_total += weight;
#pragma unroll
    for (int n = 0; n < kMaxHeadDim / 32; ++n) {
      const int i = 32 * n + lane;
      if (i < args.value_dim)
        own_sums[n] += weight * cached(args.values, args.value_scales, args.new_v, key, i);
    }
  }

#pragma unroll
  for (int n = 0; n < kMaxHeadDim / 32; ++n) {
    if (32 * n + lane < args.value_dim) atomicAdd(&sums[32 * n + lane], own_sums[n]);
  }
  if (lane == 0) atomicAdd(&total, own_total);
  __syncthreads();
  float* const out = args.out + (1ll * layer * gridDim.x + blockIdx.x) * args.value_dim;
  for (int i = threadIdx.x; i < args.value_dim; i += Config::kThreads) {
    out[i] = total ? sums[i] / total : 0;
  }
}

}  // namespace stepgraph
