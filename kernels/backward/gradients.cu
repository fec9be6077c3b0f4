// One pass of the gradients. Grid: a persistent block for each SM (scheduler.cuh).
//
// With P = softmax(Q K^T) and dS = P * (dO V^T - delta), every pass holds two tiles, streams the
// other two, and works out a tile of P and dS from them, or of their transposes:
//   held    streamed   sums
//   Q, dO   K, V       dQ = dS K, written once
//   K, V    Q, dO      dK = dS^T Q and dV = P^T dO, added to float32 pages, which rows may share
// Where dK and dV do not both fit in registers, each has a pass.
#include "../prefill/mma.cuh"
#include "../prefill/scheduler.cuh"
#include "arguments.cuh"

namespace stepgraph::prefill {

template <class C, int kRows>
struct Pair {
  SmemTile<typename C::Query, kRows, C::kHeadDim> first;    // Q or K
  SmemTile<typename C::Query, kRows, C::kValueDim> second;  // dO or V

  void load_queries(const BackwardArguments& args, const Query<C::kGroup>& query, bool valid) {
    first.template load<C::kAligned>(query.in(args.q, valid), args.q);
    second.template load<C::kAligned>(query.in(args.d_out, valid), args.d_out);
  }

  void load_keys(const BackwardArguments& args, const char* key, const char* value) {
    first.template load<typename C::Query, C::kAligned>(key, args.k_pages);
    second.template load<typename C::Query, C::kAligned>(value, args.v_pages);
  }
};

template <class C>
struct BackwardShared {
  Pair<C, 64 * C::kConsumers> held[C::kHeldStages];
  Pair<C, C::kStreamed> streamed[C::kStages];
  QueryStats stats[C::kStages][C::kStreamed];
  WorkTile work[C::kHeldStages];
  Barriers<C::kHeldStages> held_barriers;
  Barriers<C::kStages> streamed_barriers;
  int mailbox[2];

  void init_barriers() {
    held_barriers.init(C::kConsumers);
    streamed_barriers.init(C::kConsumers);
  }
};

template <class C>
Range keys_seen(const BackwardArguments& args, const WorkTile& work,
                const Query<C::kGroup>& query) {
  if ((C::kRanges || C::kScore) && !query.exists) return {};
  if constexpr (C::kRanges) return range_at(args.plan.ranges, query.token);
  return args.mask.keys(query.position, work.span.length);
}

// Of a streamed key. One that no held query sees may hold anything, so it has none.
template <class C>
Slot streamed_slot(const BackwardArguments& args, const WorkTile& work, int key) {
  bool valid = key < work.end;
  if (C::kRanges && work.gaps) valid &= work.ranges<C>().any_sees(args.plan.ranges, key);
  return args.slot_of(work.row, key, valid);
}

template <class C>
void produce(const BackwardArguments& args, BackwardShared<C>& shared) {
  PipelineState<C::kHeldStages> held(shared.held_barriers);
  PipelineState<C::kStages> streamed(shared.streamed_barriers);
  TileScheduler<C, C::kHoldsKeys, false, C::kRanges> scheduler(args, shared.mailbox);
  const int streamed_index = shared.streamed[0].first.own_row();
  for (WorkTile work = scheduler.first();; work = scheduler.next()) {
    const bool any = work.begin < work.end;
    const int held_index = work.first + shared.held[0].first.own_row();
    int index = work.begin + streamed_index;
    Slot slot = C::kHoldsKeys
                    ? args.slot_of(work.row, held_index, any && held_index < work.span.length)
                    : streamed_slot<C>(args, work, index);
    const int stage = held.await_empty();
    if (threadIdx.x == 0) shared.work[stage] = work;
    if (any && C::kHoldsKeys) {
      shared.held[stage].load_keys(args, slot.in(args.k_pages, work.kv_head),
                                   slot.in(args.v_pages, work.kv_head));
    } else if (any) {
      // A query that sees nothing may hold anything.
      const Query<C::kGroup> query(work, held_index);
      shared.held[stage].load_queries(args, query, keys_seen<C>(args, work, query).end > 0);
    }
    held.publish();
    if (work.row < 0) return;
#pragma unroll 1
    for (int first = work.begin; first < work.end; first += C::kStreamed) {
      if constexpr (C::kHoldsKeys) {
        const Query<C::kGroup> query(work, index);
        const bool sees = index < work.end && (!C::kRanges || keys_seen<C>(args, work, query).end);
        const int stage = streamed.await_empty();
        shared.streamed[stage].load_queries(args, query, sees);
        if (streamed_index < C::kStreamed) {
          const auto* stats = stats_of<C::kGroup>(args, query.token, query.head);
          copy_or_zero(reinterpret_cast<uint4&>(shared.stats[stage][streamed_index]),
                       reinterpret_cast<const char*>(stats), index < work.end);
        }
        index += C::kStreamed;
      } else {
        const char* key = slot.in(args.k_pages, work.kv_head);
        const char* value = slot.in(args.v_pages, work.kv_head);
        index += C::kStreamed;
        slot = streamed_slot<C>(args, work, index);
        shared.streamed[streamed.await_empty()].load_keys(args, key, value);
      }
      streamed.publish();
    }
    scheduler.claim();
  }
}

// Turns a tile of Q K^T into P, and one of dO V^T into dS.
template <class C, bool kMasked>
void differentiate(const BackwardArguments& args, const WorkTile& work, int first,
                   const QueryStats (&own)[2], const QueryStats* streamed,
                   float (&scores)[C::kStreamed / 2], float (&d_scores)[C::kStreamed / 2]) {
  const ScoreRule<C> rule(args.score);
#pragma unroll
  for (int i = 0; i < C::kStreamed / 2; ++i) {
    const int across = first + streamed_row(i), down = work.first + held_row(i / 2 % 2);
    const int key = C::kHoldsKeys ? down : across;
    const Query<C::kGroup> query(work, C::kHoldsKeys ? across : down);
    const QueryStats& stats = C::kHoldsKeys ? streamed[streamed_row(i)] : own[i / 2 % 2];
    const float2 pair = reinterpret_cast<const float2&>(stats);
    float derivative;
    float score = rule.apply(scores[i], stats.slope, abs(query.position - key), derivative);
    bool seen = !kMasked || keys_seen<C>(args, work, query).has(key);
    if constexpr (C::kScore) {
      const ScoreSite site = {work.row, query.head, query.position, key};
      if (seen || !C::kReadsData) {
        derivative *= rule.rewrite_derivative(args.score, score, site);
        score = kLog2E * rule.rewrite(args.score, score, site);
      }
      seen &= score != minus_infinity();
    }
    scores[i] = seen ? power_of_two(score - pair.x) : 0;
    if constexpr (C::kFirstSums) d_scores[i] = scores[i] * (d_scores[i] - pair.y) * derivative;
    // A held key that no query sees may hold anything, and so may a hidden score's derivative.
    if ((C::kRanges || C::kScore) && !seen) d_scores[i] = 0;
  }
}

template <class C>
bool needs_mask(const BackwardArguments& args, const WorkTile& work, int first) {
  const int held = work.first + 64 * consumer_index();
  const int key = C::kHoldsKeys ? held : first, keys = C::kHoldsKeys ? 64 : C::kStreamed;
  const int query = C::kHoldsKeys ? first : held, queries = C::kHoldsKeys ? C::kStreamed : 64;
  const auto seen_by = [&](int index) {
    return keys_seen<C>(args, work, Query<C::kGroup>(work, index));
  };
  if constexpr (C::kRanges) {
    bool partly = false;
#pragma unroll
    for (int i = 0; i < queries; i += 32) {
      const Range seen = seen_by(query + i + threadIdx.x % min(queries, 32));
      partly |= key < seen.begin || key + keys > seen.end;
    }
    return __any_sync(kAllLanes, partly);
  }
  if (C::kScore && query + queries > work.span.count * C::kGroup) return true;
  return key < seen_by(query + queries - 1).begin || key + keys > seen_by(query).end;
}

template <int kDim>
void add_to_page(float* page_sums, const BackwardArguments& args, const WorkTile& work,
                 const Slot& slot, const float (&sums)[sums_for(kDim)], int half, float factor) {
  const long long token = 1ll * slot.page * args.page_size + slot.offset;
  auto* row = reinterpret_cast<float4*>(page_sums + (token * args.kv_heads + work.kv_head) * kDim);
  each_four<kDim>(sums, half, factor, [&](int column, float4 four) {
    if (slot.offset < 0) return;
#if __CUDA_ARCH__ >= 900
    atomicAdd(row + column, four);
#else
    atomicAdd(&row[column].x, four.x), atomicAdd(&row[column].y, four.y);
    atomicAdd(&row[column].z, four.z), atomicAdd(&row[column].w, four.w);
#endif
  });
}

template <class C>
void write_dq(const BackwardArguments& args, const WorkTile& work,
              const float (&sums)[sums_for(C::kHeadDim)], int half) {
  const Query<C::kGroup> query(work, work.first + held_row(half));
  const float factor = work.bad ? not_a_number() : args.score.scale;
  char* const dq = query.in(args.dq.out, query.token < args.tokens);
  write_row<typename C::Query, C::kHeadDim>(args.dq, dq, sums, half, factor);
}

template <class C>
void consume(const BackwardArguments& args, BackwardShared<C>& shared) {
  using T = typename C::Query;
  using P = Mma<T>;
  PipelineState<C::kHeldStages> held(shared.held_barriers);
  PipelineState<C::kStages> streamed(shared.streamed_barriers);
  for (;;) {
    const int held_stage = held.await_full();
    const WorkTile work = shared.work[held_stage];
    if (work.row < 0) return;
    const bool any = work.begin < work.end;
    QueryStats own[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Query<C::kGroup> query(work, work.first + held_row(half));
      if (C::kHoldsKeys || !any || !query.exists) continue;
      own[half] = *stats_of<C::kGroup>(args, query.token, query.head);
    }
    float first_sums[sums_for(C::kHeadDim)] = {}, second_sums[sums_for(C::kValueDim)] = {};

#pragma unroll 1
    for (int first = work.begin; first < work.end; first += C::kStreamed) {
      const int stage = streamed.await_full();
      const auto& own_rows = shared.held[held_stage];
      const auto& other_rows = shared.streamed[stage];
      float scores[C::kStreamed / 2], d_scores[C::kStreamed / 2];
      P::gemm_ss(scores, own_rows.first, other_rows.first);
      if constexpr (C::kFirstSums) {
        P::gemm_ss(d_scores, own_rows.second, other_rows.second);
        P::template wait<0>(scores, d_scores);
      } else {
        P::template wait<0>(scores);
      }
      if (needs_mask<C>(args, work, first)) {
        differentiate<C, true>(args, work, first, own, shared.stats[stage], scores, d_scores);
      } else {
        differentiate<C, false>(args, work, first, own, shared.stats[stage], scores, d_scores);
      }
      FragmentA<T, C::kStreamed / 2> p, ds;
      if constexpr (C::kSecondSums) p.set(scores);
      if constexpr (C::kFirstSums) ds.set(d_scores);
      if constexpr (C::kSecondSums)
        P::template gemm_rs<C::kValueDim>(second_sums, p, other_rows.second);
      if constexpr (C::kFirstSums)
        P::template gemm_rs<C::kHeadDim>(first_sums, ds, other_rows.first);
      if constexpr (C::kSecondSums) P::template wait<0>(second_sums);
      if constexpr (C::kFirstSums) P::template wait<0>(first_sums);
      streamed.release();
    }
    held.release();

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if constexpr (C::kHoldsKeys) {
        const int key = work.first + held_row(half);
        const Slot slot = args.slot_of(work.row, key, any && key < work.span.length);
        if constexpr (C::kFirstSums) {
          add_to_page<C::kHeadDim>(args.sums[0], args, work, slot, first_sums, half,
                                   args.score.scale);
        }
        if constexpr (C::kSecondSums) {
          add_to_page<C::kValueDim>(args.sums[1], args, work, slot, second_sums, half, 1);
        }
      } else {
        write_dq<C>(args, work, first_sums, half);
      }
    }
  }
}

template <class Config>
__global__ void __launch_bounds__(kWarpgroup * (1 + Config::kConsumers), 1)
    gradients(const __grid_constant__ BackwardArguments args) {
  auto& shared = open_shared<Config, BackwardShared<Config>>();
  specialize_warps<Config>([&] { produce(args, shared); }, [&] { consume(args, shared); });
}

}  // namespace stepgraph::prefill
