// Takes the snapshot of a step's `key_ranges`, before its plan. Any grid: a block takes a row.
#include "../prefill/spans.cuh"

namespace stepgraph::prefill {

inline Range read_range(const PrefillPlanArguments& args, int row, int token, int length) {
  const TensorView& given = args.key_ranges.pairs;
  const VectorView pair = {locate<char>(given, row, token, 0), given.element, args.key_ranges.kind};
  const long long first = max(load_index(pair, 0), 0ll);
  const long long end = min(load_index(pair, 1), 1ll * length);
  return first < end ? Range{int(first), int(end)} : Range{};
}

// For the backward pass: finds the first and the last query that see each of the row's tiles of
// keys. A query need not mark a tile that its neighbour on that side sees too.
template <int kThreads>
void find_tile_queries(const PrefillPlanArguments& args, int row, const RowRanges& own) {
  const PrefillPlan& plan = args.plan;
  int2* const queries = plan.tile_queries + 1ll * row * plan.row_tiles;
  for (int tile = threadIdx.x; tile < plan.row_tiles; tile += kThreads) {
    queries[tile] = {own.count, 0};
  }
  __syncthreads();
  const auto tiles_of = [&](int query) -> Range {
    const Range keys =
        Range{0, own.count}.has(query) ? range_at(plan.ranges, own.start + query) : Range{};
    if (!keys.end) return {};
    return {(keys.begin - own.begin) / args.tile_keys,
            ceil_div(keys.end - own.begin, args.tile_keys)};
  };
  const auto each_but = [](Range tiles, Range but, auto visit) {
    for (int tile = tiles.begin; tile < min(tiles.end, but.begin); ++tile) visit(tile);
    for (int tile = max(tiles.begin, but.end); tile < tiles.end; ++tile) visit(tile);
  };
  for (int query = threadIdx.x; query < own.count; query += kThreads) {
    const Range tiles = tiles_of(query);
    each_but(tiles, tiles_of(query - 1), [&](int tile) { atomicMin(&queries[tile].x, query); });
    each_but(tiles, tiles_of(query + 1), [&](int tile) { atomicMax(&queries[tile].y, query + 1); });
  }
}

template <class Config>
__global__ void __launch_bounds__(Config::kThreads)
    snapshot_ranges(const __grid_constant__ PrefillPlanArguments args) {
  constexpr int kThreads = Config::kThreads, kTogether = 8;  // loads in flight
  __shared__ RowRanges own;
  __shared__ int length;
  for (int row = blockIdx.x; row < args.plan.max_batch; row += gridDim.x) {
    if (threadIdx.x == 0) {
      const Span span = read_given_span(args, row);
      const bool fits = span.start + span.count <= args.key_ranges.tokens;
      length = max(span.length, 0);
      own = {span.start, fits ? span.count : -1, max(length - span.count, 0), kMaxInt, 0};
    }
    __syncthreads();
    const int start = own.start, count = own.count;
    int begin = kMaxInt, narrowest = kMaxInt, widest = 0;
    for (int base = threadIdx.x; base < count; base += kTogether * kThreads) {
      Range keys[kTogether];
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        keys[i] = read_range(args, row, start + min(base + i * kThreads, count - 1), length);
      }
#pragma unroll
      for (int i = 0, query = base; i < kTogether; ++i, query += kThreads) {
        if (query < count) args.plan.ranges[start + query] = {keys[i].begin, keys[i].end};
        if (keys[i].end) begin = min(begin, keys[i].begin);
        narrowest = min(narrowest, keys[i].end - keys[i].begin);
        widest = max(widest, keys[i].end - keys[i].begin);
      }
    }
    begin = __reduce_min_sync(kAllLanes, begin);
    narrowest = __reduce_min_sync(kAllLanes, narrowest);
    widest = __reduce_max_sync(kAllLanes, widest);
    if (threadIdx.x % 32 == 0) {
      atomicMin(&own.begin, begin), atomicMin(&own.narrowest, narrowest);
      atomicMax(&own.widest, widest);
    }
    __syncthreads();
    if (threadIdx.x == 0) args.plan.row_ranges[row] = own;
    if (args.tile_keys && count > 0) find_tile_queries<kThreads>(args, row, own);
    __syncthreads();
  }
}

}  // namespace stepgraph::prefill
