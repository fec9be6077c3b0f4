// Attention for many queries a row. Grid: a persistent block for each SM (scheduler.cuh).
//
// A block holds 64 queries for each consumer, or with wide values 64 for both (forward.cuh), and
// streams the keys and values that they see.
#include "../common/pdl.cuh"
#include "online_softmax.cuh"
#include "producer.cuh"

namespace stepgraph::prefill {

template <class S>
class Consumer {
  using P = typename S::P;
  using Weights = typename S::Weights;
  // Overlapping takes two tiles of keys at once, which latent values need the stages for.
  static constexpr bool kOverlaps = !S::kWide && !(S::kLatent && S::kStages < 3);
  static constexpr bool kInHalves = S::kWide && P::kAsynchronous && !S::kTokenScales;

 public:
  Consumer(const Problem& problem, ForwardShared<S>& shared)
      : problem(problem),
        shared(shared),
        queries(shared.query_barriers),
        keys(shared.key_barriers),
        values(S::kLatent ? shared.key_barriers : shared.value_barriers),
        handover(shared.handover_barriers) {}

  __forceinline__ void run() {
    Saved<S> saved;
    for (int index = 0;; index = shared.work_after(index)) {
      queries.await_full();
      const WorkTile& work = shared.work[index];
      if (work.row < 0) return;
      // A split row's short last tile keeps pace with its others, so that they share keys in L2.
      const int first = work.slot < 0 ? work.first : 0;
      const bool all_hold = S::kHeld == 64 || first + 64 < work.span.count * S::kGroup;
      if (all_hold || consumer_index() == 0) {
        attend(work, all_hold, saved);
      } else {
        let_pass(work);
      }
    }
  }

 private:
  __forceinline__ void attend(const WorkTile& work, bool in_turns, Saved<S>& saved) {
    const float2 scales = query_scales(work);
#pragma unroll 1
    for (int first = S::first_key(work);;) {
      Accumulator<S> state(problem, work, scales, saved);
      const int stop = S::kInvariant ? min((first & -kChunkKeys) + kChunkKeys, work.end) : work.end;
      if (first >= stop) {
        queries.release();
      } else if constexpr (kOverlaps) {
        stream_overlapped(state, first, stop, in_turns);
      } else {
        stream_in_order(state, first, stop);
      }
      if (S::kFlushKeys && stop - first > S::kFlushKeys) state.restore();
      float v_scale = S::Format::scale(problem.v_scale, work.kv_head);
      if constexpr (S::kInvariant) {
        state.close_chunk(first == S::first_key(work), stop == work.end, v_scale);
        if ((first = stop) < work.end) continue;
        v_scale = 1;
      }
      return state.upper.finish(state.sums, v_scale), state.lower.finish(state.sums, v_scale);
    }
  }

  // The queries are needed until the work's last chunk has its scores.
  void pass_queries(const Accumulator<S>& state, int stop) {
    if (!S::kInvariant || stop == state.upper.work.end) queries.release();
  }

  // What the products of the thread's two queries must be multiplied by.
  float2 query_scales(const WorkTile& work) {
    const float k_scale = S::Format::scale(problem.k_scale, work.kv_head);
    if constexpr (kSame<typename S::Operand, typename S::Query>) return {k_scale, k_scale};
    if (work.begin >= work.end || follows()) return {1, 1};
    auto& tile = shared.queries[queries.position()];
    const float upper = tile.fit_to_fp16(held_row(0)), lower = tile.fit_to_fp16(held_row(1));
    fence_for_wgmma();
    sync_consumer();
    return {k_scale * upper, k_scale * lower};
  }

  // While one tile's scores are turned into weights, the tensor cores add the last tile's values.
  __forceinline__ void stream_overlapped(Accumulator<S>& state, int start, int stop,
                                         bool in_turns) {
    float scores[S::kScores];
    Weights weights;
    multiply_keys(scores, await(keys));
    P::template wait<0>(scores);
    weigh(state, start, scores);
    weights.set(scores);
#pragma unroll 1
    for (int first = start + S::kStreamed; first < stop; first += S::kStreamed) {
      const int key_stage = await(keys);
      if (in_turns) ping_pong.take();
      multiply_keys(scores, key_stage);
      multiply_values(state, weights);
      if (in_turns) ping_pong.pass();
      P::template wait<1>(scores);
      weigh(state, first, scores);
      P::template wait<0>(state.sums);
      values.release();
      weights.set(scores);
      state.rescale();
      state.flush_if_due(first - start);
    }
    pass_queries(state, stop);
    multiply_values(state, weights);
    P::template wait<0>(state.sums);
    values.release();
  }

  // One tile at a time, so that the producer can fill the other stage throughout.
  __forceinline__ void stream_in_order(Accumulator<S>& state, int start, int stop) {
#pragma unroll 1
    for (int first = start; first < stop; first += S::kStreamed) {
      state.flush_if_due(first - start);
      Weights weights;
      const int key_stage = await(keys);
      if (follows()) {
        pass_keys();
        receive(state, weights);
      } else if constexpr (kInHalves) {
        lead_in_halves(state, key_stage, first, stop);
        continue;
      } else {
        float scores[S::kScores];
        multiply_keys(scores, key_stage);
        P::template wait<0>(scores);
        weigh(state, first, scores);
        weights.set(scores);
        hand_over(state, weights);
      }
      if (first + S::kStreamed >= stop) pass_queries(state, stop);
      state.rescale();
      multiply_values(state, weights);
      P::template wait<0>(state.sums);
      values.release();
    }
  }

  // Both consumers wait for these weights, so the tensor cores start on the first half of them.
  __forceinline__ void lead_in_halves(Accumulator<S>& state, int key_stage, int first, int stop) {
    constexpr int kMiddle = S::kScores / 2;
    float scores[S::kScores];
    Weights weights;
    multiply_keys(scores, key_stage);
    P::template wait<0>(scores);
    pass_keys();
    if (first + S::kStreamed >= stop) pass_queries(state, stop);
    state.find_maxima(first, scores);
    state.rescale();
    const auto& tile = await_values();
    state.template exponentiate<0, kMiddle>(scores);
    weights.template set<0, kMiddle>(scores);
    P::template gemm_rs<S::kColumns, 0, 2>(state.sums, weights, tile);
    state.template exponentiate<kMiddle>(scores);
    weights.template set<kMiddle>(scores);
    P::template gemm_rs<S::kColumns, 1, 2>(state.sums, weights, tile);
    hand_over(state, weights);
    P::template wait<0>(state.sums, weights.pairs);
    values.release();
  }

  // For a consumer that holds no query.
  void let_pass(const WorkTile& work) {
    const int start = S::first_key(work), end = work.end;
    queries.release();
#pragma unroll 1
    for (int first = start; first < end + S::kStreamed && start < end; first += S::kStreamed) {
      if (first < end) keys.template await_full<false>(), pass_keys();
      if (first > start) values.template await_full<false>(), values.release();
    }
  }

  static int await(const PipelineState<S::kStages>& ring) {
    return ring.template await_full<S::kCopied>();
  }

  // A latent tile is released as values.
  void pass_keys() { S::kLatent ? keys.advance() : keys.release(); }

  __forceinline__ void multiply_keys(float (&scores)[S::kScores], int stage) {
    P::gemm_ss(scores, shared.queries[queries.position()], shared.keys[stage]);
  }

  // Passes the keys, and turns their products into the weights of the values.
  __forceinline__ void weigh(Accumulator<S>& state, int first, float (&scores)[S::kScores]) {
    const auto apply_mantissas = [&, stage = keys.position()] {
#pragma unroll
      for (int i = 0; i < S::kScores; ++i) {
        scores[i] = __fmul_rn(scores[i], shared.mantissas[stage * S::kStreamed + streamed_row(i)]);
      }
    };
    if constexpr (S::kTokenScales) apply_mantissas();
    pass_keys();
    state.find_maxima(first, scores);
    state.exponentiate(scores);
    if constexpr (S::kTokenScales && S::kLatent) {
      apply_mantissas();
      if constexpr (kSame<typename S::Operand, Float16>) {  // its weights reach 2^15 without them
#pragma unroll
        for (float& weight : scores) weight = fminf(weight, 65504);
      }
    }
  }

  __forceinline__ const auto& await_values() const {
    return shared.values_in(S::kLatent ? values.position() : await(values));
  }

  __forceinline__ void multiply_values(Accumulator<S>& state, Weights& weights) {
    P::template gemm_rs<S::kColumns>(state.sums, weights, await_values(), S::first_block());
  }

  // The second consumer of wide values takes its weights and its softmax from the first.
  static bool follows() { return S::kWide && consumer_index(); }

  __forceinline__ void hand_over(const Accumulator<S>& state, const Weights& weights) {
    if constexpr (S::kWide) {
      const unsigned thread = threadIdx.x % kWarpgroup;
      handover.await_empty();
#pragma unroll
      for (int i = 0; i < Handover<S>::kChunks; ++i) {
        shared.handover.weights[i][thread] = reinterpret_cast<const uint4*>(&weights)[i];
      }
      shared.handover.states[thread] = {state.upper.max, state.lower.max, state.upper.total,
                                        state.lower.total};
      handover.publish_stores();
    }
  }

  __forceinline__ void receive(Accumulator<S>& state, Weights& weights) {
    if constexpr (S::kWide) {
      const unsigned thread = threadIdx.x % kWarpgroup;
      handover.template await_full<false>();
#pragma unroll
      for (int i = 0; i < Handover<S>::kChunks; ++i) {
        reinterpret_cast<uint4*>(&weights)[i] = shared.handover.weights[i][thread];
      }
      const float4 given = shared.handover.states[thread];
      handover.release();
      state.upper.raise_max(given.x), state.lower.raise_max(given.y);
      state.upper.total = given.z, state.lower.total = given.w;
    }
  }

  const Problem& problem;
  ForwardShared<S>& shared;
  PipelineState<S::kHeldStages> queries;
  PipelineState<S::kStages> keys, values;
  PipelineState<1> handover;
  const PingPongBarrier<kOverlaps && P::kAsynchronous && S::kConsumers == 2> ping_pong;
};

template <class Config>
__global__ void __launch_bounds__(kWarpgroup * (1 + Config::kConsumers), 1)
    prefill(const __grid_constant__ Problem problem) {
  using S = ForwardShape<Config>;
  using Scheduler = TileScheduler<S, false, true>;
  auto& shared = open_shared<S, ForwardShared<S>>();
  wait_then_release();
  // Decode's kernel may be waiting for the SMs of the blocks that have nothing to do.
  const Totals& totals = *problem.plan.totals;
  const bool idle = Scheduler::worker(totals) >= Scheduler::items(problem);
  if (idle && !totals.broken && totals.first_spare >= problem.tokens) return;
  const auto consume = [&] {
    constexpr int kThreads = kWarpgroup * S::kConsumers;
    fill_spare_tokens<typename S::Query>(
        problem, problem.results, problem.query_heads, S::kValueDim,
        blockIdx.x * kThreads + threadIdx.x - kWarpgroup, gridDim.x * kThreads);
    Consumer<S>(problem, shared).run();
  };
  // A recording may meet steps with and without `key_ranges`. Each kind has a producer of its own.
  const auto produce_step = [&] {
    if constexpr (S::kRanges) {
      if (totals.ranged) return produce<S, true>(problem, shared);
    }
    produce<S, false>(problem, shared);
  };
  specialize_warps<S>(produce_step, consume);
}

}  // namespace stepgraph::prefill
