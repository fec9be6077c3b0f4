// The backward pass's preprocess and postprocess. Either takes any number of blocks.
#include "arguments.cuh"

namespace stepgraph::prefill {

constexpr int kQueryLanes = 8;

// The last row that starts at or before `token`.
inline int row_of(const PrefillPlan& plan, int token) {
  int row = 0;
  for (int step = 1 << 31 - __clz(plan.max_batch); step; step /= 2) {
    if (row + step < plan.max_batch && plan.spans[row + step].start <= token) row += step;
  }
  return row;
}

// Works out each query's stats, on kQueryLanes threads, and fills dq for tokens that no row has.
template <class C>
__global__ void prepare_backward(const __grid_constant__ BackwardArguments args) {
  using T = typename C::Query;
  constexpr int kUnit = C::kAligned ? 16 / sizeof(T) : 1;
  struct alignas(kUnit * sizeof(T)) Unit {
    T elements[kUnit];
  };
  const int heads = args.kv_heads * C::kGroup, lane = threadIdx.x % kQueryLanes;
  const int thread = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
  fill_spare_tokens<T>(args, args.dq, heads, C::kHeadDim, thread, threads);

  const int queries = min(args.plan.totals->tokens, args.tokens) * heads;
  const unsigned team = (1u << kQueryLanes) - 1 << (threadIdx.x % 32 - lane);
  for (int query = thread / kQueryLanes; query < queries; query += threads / kQueryLanes) {
    const int token = query / heads, head = query % heads, row = token / args.row_tokens;
    const float lse = *locate<float>(args.results.lse, row, token, head);
    float delta = 0;
#pragma unroll 4
    for (int element = lane * kUnit; element < C::kValueDim; element += kQueryLanes * kUnit) {
      const Unit out = *locate<Unit>(args.results.out, row, token, head, element);
      const Unit d_out = *locate<Unit>(args.d_out, row, token, head, element);
#pragma unroll
      for (int i = 0; i < kUnit; ++i) {
        // A query that sees nothing has zeros in `out`, and may have anything in `d_out`.
        const float result = float(out.elements[i]);
        if (result != 0) delta += result * float(d_out.elements[i]);
      }
    }
#pragma unroll
    for (int distance = 1; distance < kQueryLanes; distance *= 2) {
      delta += __shfl_xor_sync(team, delta, distance);
    }
    if (lane > 0) continue;
    const float slope =
        ScoreRule<C>::slope_of(args.score, C::kRowSlopes ? row_of(args.plan, token) : 0, head);
    *stats_of<C::kGroup>(args, token, head) = {kLog2E * lse, delta, slope};
  }
}

template <class C, int kWhich>
void round_pages(const BackwardArguments& args) {
  using T = typename C::Query;
  constexpr int kColumns = (kWhich ? C::kValueDim : C::kHeadDim) / 4;
  const PagedView& pages = args.d_pages[kWhich];
  const long long count = 1ll * args.page_count * args.page_size * args.kv_heads * kColumns;
  for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < count;
       i += gridDim.x * blockDim.x) {
    const float4 four = reinterpret_cast<const float4*>(args.sums[kWhich])[i];
    const long long slot = i / kColumns / args.kv_heads;
    char* target =
        reinterpret_cast<char*>(locate<T>(pages, slot / args.page_size, slot % args.page_size,
                                          i / kColumns % args.kv_heads, i % kColumns * 4));
    store_four<T>(target, pages.element, four, args.packed);
  }
}

// A sink takes probability and has no value, so its gradient is the sum of -P * delta.
template <class C>
void sum_sinks(const BackwardArguments& args) {
  __shared__ float warp_sums[32];
  const Totals& totals = *args.plan.totals;
  for (int head = blockIdx.x; head < args.kv_heads * C::kGroup; head += gridDim.x) {
    const float sink = kLog2E * load_number(args.results.sinks, head);
    float sum = totals.broken ? not_a_number() : 0;
    for (int token = threadIdx.x; token < min(totals.tokens, args.tokens); token += blockDim.x) {
      const QueryStats stats = *stats_of<C::kGroup>(args, token, head);
      // Where `lse` is infinite, `delta` is 0.
      if (stats.delta != 0) sum -= power_of_two(sink - stats.lse) * stats.delta;
    }
    sum = sum_lanes(sum);
    if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = sum;
    __syncthreads();
    if (threadIdx.x == 0) {
      for (int warp = 1; warp < blockDim.x / 32; ++warp) sum += warp_sums[warp];
      const VectorView& target = args.d_sinks;
      store_number(const_cast<char*>(target.data) + head * target.stride, target.kind, sum);
    }
    __syncthreads();
  }
}

template <class C>
__global__ void conclude_backward(const __grid_constant__ BackwardArguments args) {
  if (args.d_sinks.data) sum_sinks<C>(args);
  round_pages<C, 0>(args);
  round_pages<C, 1>(args);
}

}  // namespace stepgraph::prefill
