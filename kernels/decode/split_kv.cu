// Split-KV attention over one share of the plan. Grid: (KV heads x blocks per head, workers).
//
// A block owns one KV head's queries over its worker's segments. Its warps form teams, usually of
// one. Each team streams every kTeams-th tile through a ring of its own, so the main loop has no
// block-wide barrier; the warps of a larger team share the tiles and divide the queries. At the
// end of a segment the teams' states are combined through shared memory. A whole row goes to
// `out`, and a part of one to the workspace for combine.cu.
#include "../common/pdl.cuh"
#include "inputs.cuh"
#include "loader.cuh"
#include "mma.cuh"
#include "scores.cuh"

namespace stepgraph::decode {

// A warp's online softmax over its tiles of one segment, in the fragments of mma.cuh.
template <class S>
struct OnlineSoftmax {
  float maxima[S::kQueryTiles][2];
  float totals[S::kQueryTiles][2] = {};  // of this thread's tokens alone
  typename Fragments<S>::Sums sums = {};

  OnlineSoftmax() {
#pragma unroll
    for (auto& pair : maxima) pair[0] = pair[1] = kLowest;
  }

  // Turns scores into weights, in place.
  void exponentiate(typename Fragments<S>::Scores& scores) {
    exponentiate(scores, [](float one, float other) {
      return shifted_max<typename S::Operand>(fmaxf(one, other));
    });
  }

  // Into weights times the values' scales. It is those products that must suit float16, so they
  // set the maximum.
  void exponentiate(typename Fragments<S>::Scores& scores, const TokenScales& scales) {
    const float shifts[] = {shifted_max<Float16>(scales.exponent(0)),
                            shifted_max<Float16>(scales.exponent(1))};
    exponentiate(scores, [&](float one, float other) {
      return fmaxf(__fadd_ru(one, shifts[0]), __fadd_ru(other, shifts[1]));
    });
    scales.apply(scores);
  }

  // `maximum` takes a query's scores for the thread's two tokens.
  template <class Maximum>
  void exponentiate(typename Fragments<S>::Scores& scores, Maximum maximum) {
#pragma unroll
    for (int n = 0; n < S::kQueryTiles; ++n) {
      const float highest[] = {maximum(scores[n][0], scores[n][2]),
                               maximum(scores[n][1], scores[n][3])};
      if (__any_sync(kAllLanes, highest[0] > maxima[n][0] || highest[1] > maxima[n][1])) {
        update_max(n, 0, highest[0]);
        update_max(n, 1, highest[1]);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        scores[n][i] = power_of_two(scores[n][i] - maxima[n][i % 2]);
        totals[n][i % 2] += scores[n][i];
      }
    }
  }

  __forceinline__ void update_max(int n, int which, float highest) {
    highest = max_lanes<32, 4>(fmaxf(highest, maxima[n][which]));
    const float weight = power_of_two(maxima[n][which] - highest);
    maxima[n][which] = highest;
    totals[n][which] *= weight;
#pragma unroll
    for (auto& sum : sums[n]) {
      sum[which] *= weight;
      sum[2 + which] *= weight;
    }
  }

  // Moves the sums to the team's state in shared memory, which unless `kFresh` holds earlier ones.
  template <bool kFresh>
  void flush(typename S::Shared& shared, const ThreadCoord<S>& coord, const Mma<S>& mma) {
#pragma unroll
    for (int c = 0; c < 2 * S::kQueryTiles; ++c) {
      const int n = c / 2, which = c % 2;
      float total = sum_lanes<32, 4>(totals[n][which]);
      const int query = unhoisted<S::kWide>(coord.query(n, which)) - coord.block_query;
      float* state = shared.states[coord.team][query];
      float2& stats = *reinterpret_cast<float2*>(state + S::kStatePitch - 4);
      float2 old = {};
      if constexpr (!kFresh) {
        __syncwarp();
        if (query < S::kBlockQueries) old = stats;
        __syncwarp();
      }
      if (query >= S::kBlockQueries) continue;
      const float weight = power_of_two(old.x - maxima[n][which]);
      const auto move = [&](float& saved, float& recent) {
        saved = kFresh ? recent : flushed(saved, weight, recent);
        if (kFresh) recent = 0;
      };
      move(old.y, total);
      totals[n][which] = coord.lane < 4 ? total : 0;
      if (coord.lane < 4) stats = {maxima[n][which], old.y};
#pragma unroll
      for (int i = 0; i < 2 * Fragments<S>::kValueTiles; ++i) {
        move(state[mma.value_column(i / 2, i % 2)], sums[n][i / 2][2 * (i % 2) + which]);
      }
    }
  }
};

// Combines the teams' states, and writes the result or the partial. A thread takes kEach fours of
// a query's columns, which have all else in common.
template <class S>
void combine(const SplitArguments& args, const ThreadCoord<S>& coord, const Segment& segment,
             const typename S::Shared& shared, float v_scale) {
  constexpr int kColumns = S::kValueDim / 4;
  constexpr int kEach = !S::kWide ? 1 : kColumns % 4 ? 2 : 4, kStep = kColumns / kEach;
  const int queries = min(S::kBlockQueries, S::kQueries - coord.block_query);
  for (int i = unhoisted<S::kWide>(threadIdx.x); i < queries * kStep; i += S::kThreads) {
    const int query = i / kStep, column = i % kStep;
    SoftmaxState states[kEach];
#pragma unroll
    for (int j = 0; j < kEach; ++j) {
      SoftmaxState teams[S::kTeams];
#pragma unroll
      for (int team = 0; team < S::kTeams; ++team) {
        const float* state = shared.states[team][query];
        const float2 stats = *reinterpret_cast<const float2*>(state + S::kStatePitch - 4);
        teams[team] = {stats.x, stats.y,
                       reinterpret_cast<const float4*>(state)[column + j * kStep]};
      }
      states[j].merge(teams);
      states[j].scale_value(v_scale);
    }
    const int token = coord.token_of(coord.block_query + query);
    const int head = coord.head_of(coord.block_query + query);
    if (segment.slot < 0) {
      const float sink = shared.sinks[query];
#pragma unroll
      for (int j = 0; j < kEach; ++j) {
        Destination<typename S::Query>(args.results, segment.row, S::token_of(segment) + token,
                                       head, column + j * kStep)
            .finish(states[j], sink, args.results);
      }
      continue;
    }
    const long long at = (1ll * segment.slot * S::kQueryTokens + token) * args.query_heads + head;
#pragma unroll
    for (int j = 0; j < kEach; ++j)
      args.partials.values[at * kColumns + column + j * kStep] = states[j].value;
    if (column == 0) args.partials.stats[at] = {states[0].max, states[0].sum};
  }
}

template <class Config>
__global__ void __launch_bounds__(32 * Config::kWarps, 1)
    split(const __grid_constant__ SplitArguments args) {
  using S = SplitShape<Config>;
  extern __shared__ __align__(128) char memory[];
  auto& shared = *reinterpret_cast<typename S::Shared*>(memory);
  const ThreadCoord<S> coord;
  auto& ring = shared.rings[coord.team];

  // A ragged step's split runs beside its prefill kernel, which has waited for all before it. One
  // block waits for that kernel at the end, so that the merge's wait covers both.
  const auto finish = [] {
    if (S::kRagged && blockIdx.x == 0 && blockIdx.y == 0) wait_for_previous();
  };
  if constexpr (S::kRagged) release_next();
  if (!S::kRagged && !args.chained) wait_then_release();
  const Share share = args.plan.shares[blockIdx.y];
  if (!share.first.end) return S::kRagged ? finish() : wait_then_release();

  // The queries go first where they can, so as not to queue behind the pages. In a chain they may
  // not be written yet, while the pages can already be read.
  Segment segment = share.first;
  Segments<S> segments(args.plan, share);
  Loader<S> loader(args, coord, share, segments);
  Inputs<S> inputs(args, coord, shared.staged);
  const auto fill_ring = [&] {
#pragma unroll 1
    for (auto& stage : ring) loader.load(stage);
  };
  if (args.chained) {
    fill_ring();
    wait_then_release();
  }
  inputs.fetch(segment);
  const float k_scale = S::Format::scale(args.k_scale, coord.kv_head);
  const float v_scale = S::Format::scale(args.v_scale, coord.kv_head);
  if (!args.chained) fill_ring();
  if (threadIdx.x < S::kBlockQueries) {
    shared.sinks[threadIdx.x] =
        load_sink(args.results, coord.head_of(coord.block_query + threadIdx.x));
  }
  Mma<S> mma(coord);
  TileScores<S> scoring(args, coord, k_scale);
  // A bad row's tiles pass through the ring unread, and combine.cu gives it NaN.
  bool good = inputs.stage(segment, k_scale, v_scale);
  __syncthreads();

  for (int next = share.next, stage = 0;; ++next) {
    const bool more = next < segments.stop;
    if (Inputs<S>::kFew && more) inputs.fetch(segments[next]);
    if (good) {
      mma.read_queries(shared.staged);
      scoring.enter(segment);
    }
    const int first_new = !S::kRagged && args.new_k.data ? segment.length - segment.count : kMaxInt;
    OnlineSoftmax<S> softmax;

    int first = coord.first_tile(segment.begin);
    for (bool fresh = true; fresh || (S::kFlushKeys && first < segment.end); fresh = false) {
      // The spare tile is for a window that starts inside one.
      const int keys = S::kTeams * (S::kFlushKeys + kTileTokens);
      const int stop = S::kFlushKeys ? min(first + keys, segment.end) : segment.end;
      for (; first < stop; first += coord.kTileStep) {
        char* const tile = ring[stage];
        cute::cp_async_wait<S::kStages - 1>();
        coord.sync_team();
        if (good) {
          if (first + kTileTokens > first_new)
            inputs.insert_new_tokens(segment, first, tile, k_scale, v_scale);
          typename Fragments<S>::Scores scores;
          mma.qk(tile, scores);
          constexpr bool kByTokens = kScaling<typename S::Stored> == kByToken;
          if constexpr (kByTokens) TokenScales(tile + S::kKeyScales, coord.lane).apply(scores);
          scoring.apply(first, scores);
          if constexpr (kByTokens) {
            softmax.exponentiate(scores, TokenScales(tile + S::kValueScales, coord.lane));
          } else {
            softmax.exponentiate(scores);
          }
          const Range valid = {segment.begin - first, segment.end - first};
          mma.pv(tile + S::kValueOffset, valid, scores, softmax.sums);
        }
        coord.sync_team();
        loader.load(tile);
        stage = stage + 1 < S::kStages ? stage + 1 : 0;
      }
      if (__builtin_expect(fresh, true)) {
        softmax.template flush<true>(shared, coord, mma);
      } else {
        softmax.template flush<false>(shared, coord, mma);
      }
    }

    // One barrier is enough, but racecheck 2025.3 reports a hazard across it. 2026.4 does not.
    if constexpr (S::kTeamWarps > 1) __syncthreads();
    __syncthreads();
    if (good) combine(args, coord, segment, shared, v_scale);
    if (!more) return finish();
    segment = segments[next];
    if (!Inputs<S>::kFew) inputs.fetch(segment);
    good = inputs.stage(segment, k_scale, v_scale);
    segments.drop_before(next + 1);
    __syncthreads();
  }
}

}  // namespace stepgraph::decode
