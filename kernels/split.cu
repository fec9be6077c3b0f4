// Attends to one share of the plan. Grid: (KV heads x blocks per head, groups).
//
// A block owns one KV head's queries over its group's segments. Its warps form teams, usually of
// one. Each team streams every kTeams-th tile through a ring of its own, so the main loop has no
// block-wide barrier; the warps of a larger team share the tiles and divide the queries. At the
// end of a segment the teams' states are combined through shared memory. A whole row goes to
// `out`, and a part of one to the workspace for merge.cu.
#include "edges.cuh"
#include "loader.cuh"
#include "products.cuh"
#include "scoring.cuh"

namespace stepgraph {

// A warp's running softmax over its tiles of one segment, in the fragments of products.cuh.
template <class S>
struct Running {
  float maxima[S::kQueryTiles][2];
  float totals[S::kQueryTiles][2] = {};  // of this thread's tokens alone
  typename Fragments<S>::Sums sums = {};

  Running() {
#pragma unroll
    for (auto& pair : maxima) pair[0] = pair[1] = kLowest;
  }

  // Turns scores into weights, in place.
  void weigh(typename Fragments<S>::Scores& scores) {
#pragma unroll
    for (int n = 0; n < S::kQueryTiles; ++n) {
      const float highest[] = {fmaxf(scores[n][0], scores[n][2]),
                               fmaxf(scores[n][1], scores[n][3])};
      if (__any_sync(kAllLanes, highest[0] > maxima[n][0] || highest[1] > maxima[n][1])) {
        raise(n, 0, highest[0]);
        raise(n, 1, highest[1]);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        scores[n][i] = exp2f(scores[n][i] - maxima[n][i % 2]);
        totals[n][i % 2] += scores[n][i];
      }
    }
  }

  __forceinline__ void raise(int n, int which, float highest) {
    highest = fmaxf(highest, maxima[n][which]);
#pragma unroll
    for (int distance = 4; distance < 32; distance *= 2) {
      highest = fmaxf(highest, __shfl_xor_sync(kAllLanes, highest, distance));
    }
    const float weight = exp2f(maxima[n][which] - highest);
    maxima[n][which] = highest;
    totals[n][which] *= weight;
#pragma unroll
    for (auto& sum : sums[n]) {
      sum[which] *= weight;
      sum[2 + which] *= weight;
    }
  }

  // Writes [query][kStatePitch]: the columns, then the maximum and the total in the padding.
  void store(float* states, const Place<S>& place, const Products<S>& products) const {
#pragma unroll
    for (int c = 0; c < 2 * S::kQueryTiles; ++c) {
      const int n = c / 2, which = c % 2;
      float total = totals[n][which];
#pragma unroll
      for (int distance = 4; distance < 32; distance *= 2) {
        total += __shfl_xor_sync(kAllLanes, total, distance);
      }
      const int query = place.query(n, which) - place.block_query;
      if (query >= S::kBlockQueries) continue;
      float* state = states + query * S::kStatePitch;
#pragma unroll
      for (int i = 0; i < 2 * Fragments<S>::kValueTiles; ++i) {
        state[products.value_column(i / 2, i % 2)] = sums[n][i / 2][2 * (i % 2) + which];
      }
      if (place.lane < 4) {
        *reinterpret_cast<float2*>(state + S::kStatePitch - 4) = {maxima[n][which], total};
      }
    }
  }
};

// Combines the teams' states, four columns a thread, and writes the result or the partial.
template <class S>
void combine(const SplitArguments& args, const Place<S>& place, const Segment& segment,
             const float* states, float v_scale) {
  constexpr int kColumns = S::kValueDim / 4;
  const int queries = min(S::kBlockQueries, S::kQueries - place.block_query);
  for (int i = threadIdx.x; i < queries * kColumns; i += S::kThreads) {
    const int query = i / kColumns, column = i % kColumns;
    State teams[S::kTeams];
#pragma unroll
    for (int team = 0; team < S::kTeams; ++team) {
      const float* state = states + (team * S::kBlockQueries + query) * S::kStatePitch;
      const float2 stats = *reinterpret_cast<const float2*>(state + S::kStatePitch - 4);
      teams[team] = {stats.x, stats.y, reinterpret_cast<const float4*>(state)[column]};
    }
    State state;
    state.merge(teams);
    state.scale_value(v_scale);
    const int token = place.token_of(place.block_query + query);
    const int head = place.head_of(place.block_query + query);
    if (segment.slot < 0) {
      finish<typename S::Query>(state, args.results, segment.row, token, head, column);
      continue;
    }
    const long long at = (1ll * segment.slot * S::kQueryTokens + token) * args.query_heads + head;
    args.partials.values[at * kColumns + column] = state.value;
    if (column == 0) args.partials.stats[at] = {state.max, state.sum};
  }
}

template <class Config>
__global__ void __launch_bounds__(32 * Config::kWarps, 1)
    split(const __grid_constant__ SplitArguments args) {
  using S = SplitShape<Config>;
  extern __shared__ __align__(128) char shared[];
  const Place<S> place;
  char* const ring = shared + place.team * S::kRingBytes;
  float* const states = reinterpret_cast<float*>(shared + S::kTeams * S::kRingBytes);

  const Share share = args.plan.shares[blockIdx.y];
  if (!args.chained || !share.first.end) wait_then_release();
  if (!share.first.end) return;

  // Queries go first where they can, so as not to queue behind the pages. In a chain they may not
  // be written yet, while the pages can already be read.
  Segment segment = share.first;
  Loader<S> loader(args, place, share);
  Products<S> products(place);
  unsigned pages_needed = args.plan.pages_needed[segment.row];
  if (!args.chained) products.fetch_queries(args, segment.row);
#pragma unroll 1
  for (int stage = 0; stage < S::kStages; ++stage) loader.load(ring + stage * S::kStageBytes);
  if (args.chained) {
    wait_then_release();
    products.fetch_queries(args, segment.row);
  }
  constexpr bool kScaled = kSame<typename S::Stored, Float8>;
  const float k_scale = kScaled ? load_number(args.k_scale, place.kv_head) : 1;
  const float v_scale = kScaled ? load_number(args.v_scale, place.kv_head) : 1;
  Scoring<S> scoring(args, place, k_scale);

  for (int next = share.next, stage = 0;; ++next) {
    // A bad row's tiles pass through the ring unread, and merge.cu gives it NaN.
    const bool good = !is_bad(pages_needed, segment.row, args.page_count, args.batch);
    const int first_new = args.new_k.data ? segment.length - segment.count : kLargestInt;
    Running<S> running;
    products.prepare();
    if (good) scoring.enter(segment);

    for (int first = place.first_tile(segment.begin); first < segment.end;
         first += place.kTileStep) {
      char* const tile = ring + stage * S::kStageBytes;
      cute::cp_async_wait<S::kStages - 1>();
      place.sync_team();
      if (good) {
        if (first + kTileTokens > first_new) {
          NewTokens<S>::insert(args, place, segment, first, tile, k_scale, v_scale);
        }
        typename Fragments<S>::Scores scores;
        products.score(tile, scores);
        scoring.apply(first, scores);
        running.weigh(scores);
        const Wanted wanted = {segment.begin - first, segment.end - first};
        products.accumulate(tile + S::Keys::kBytes, wanted, scores, running.sums);
      }
      place.sync_team();
      loader.load(tile);
      stage = stage + 1 < S::kStages ? stage + 1 : 0;
    }

    const Segment ended = segment;
    if (next < share.stop) {
      segment = args.plan.segments[next];
      pages_needed = args.plan.pages_needed[segment.row];
      products.fetch_queries(args, segment.row);
    }
    if (next > share.next) __syncthreads();  // the last segment's states have been read
    running.store(states + place.team * S::kBlockQueries * S::kStatePitch, place, products);
    __syncthreads();
    if (good) combine(args, place, ended, states, v_scale);
    if (next >= share.stop) return;
  }
}

}  // namespace stepgraph
