// The persistent tile scheduler. A block holds one tile of a row for one KV head, and streams the
// other side past it: keys past queries, or for the keys' gradients queries past keys.
#pragma once

#include "pipeline.cuh"
#include "problem.cuh"

namespace stepgraph::prefill {

struct WorkTile {
  Span span;
  int row;  // -1: there is no more
  int kv_head;
  int first;       // of the held queries or keys
  int begin, end;  // of the streamed ones
  bool bad;
  bool shared;  // the queries are the `span.count` members from `span.start` on
  bool ranged;  // its mask is the step's `key_ranges`
  bool gaps;    // among the streamed keys may be some that no held query sees
  int slot;     // of the partial result of the first token, or past each member's; else -1
  int stride;

  // Of the held queries.
  template <class Config>
  TileRanges ranges() const {
    const unsigned token = first / Config::kGroup;
    const int end = min(ceil_div(first + Config::kHeld, Config::kGroup), span.count);
    return {int(span.start + token), int(end - token)};
  }
};

// One of a KV head's queries in a row.
template <int kGroup>
struct Query {
  int row;
  int token;  // among all tokens
  int head;
  int position;
  int slot;  // of its partial result, if the work has any
  bool exists;

  Query(const WorkTile& work, unsigned index)
      : row(work.row),
        token(work.span.start + index / kGroup),
        head(work.kv_head * kGroup + index % kGroup),
        position(work.span.length - work.span.count + index / kGroup),
        slot(work.slot + index / kGroup * work.stride),
        exists(index < work.span.count * kGroup) {}

  // For work that may be `shared`. A member that q does not have is left to the merge.
  Query(const Problem& problem, const WorkTile& work, unsigned index) : Query(work, index) {
    if (!work.shared) return;
    const Member member = problem.plan.members[min(token, work.span.start + work.span.count - 1)];
    row = member.row, token = member.token, position = member.position;
    slot = member.slot + work.slot;
    exists &= token < problem.tokens;
  }

  char* in(const TensorView& rows, bool valid = true) const {
    return valid && exists ? locate<char>(rows, row, token, head) : nullptr;
  }
};

// The producer's source of work. Rows come in order, so that the blocks share a row's pages in L2,
// and within a row the longest tiles come first.
template <class Config, bool kHoldsKeys, bool kForward = false, bool kRanged = false>
class TileScheduler {
  static constexpr int kHeld = Config::kHeld, kGroup = Config::kGroup;

 public:
  TileScheduler(const Problem& problem, int (&mailbox)[2]) : problem(problem), mailbox(mailbox) {}

  static unsigned workers(const Totals& totals) {
    return kForward && totals.workers ? totals.workers : gridDim.x;
  }
  static unsigned items(const Problem& problem) {
    const Totals& totals = *problem.plan.totals;
    return (kHoldsKeys ? totals.key_tiles : totals.tiles + totals.split_items) * problem.kv_heads;
  }

  // This block's number among the workers, or past every item if it leaves its SM to decode.
  // Adjacent blocks run in one GPC, and decode cannot fill the memory's bandwidth from a few GPCs,
  // so its SMs are spaced evenly. With few workers it has most GPCs anyway, and they are faster
  // together.
  static unsigned worker(const Totals& totals) {
    constexpr unsigned kNone = ~0u;
    const unsigned all = workers(totals);
    if (all == gridDim.x || 3 * all <= gridDim.x) return blockIdx.x < all ? blockIdx.x : kNone;
    const unsigned before = blockIdx.x * all, number = before / gridDim.x;
    return before + all >= (number + 1) * gridDim.x ? number : kNone;
  }

  WorkTile first() const { return describe(worker(*problem.plan.totals)); }

  // Each piece of work makes one claim, so the last claim brings the counter back to 0. The answer
  // is not waited for until `next`.
  void claim() {
    if (threadIdx.x == 0) claimed = atomicInc(&problem.plan.totals->claimed, count - 1);
  }

  WorkTile next() {
    side ^= 1;
    if (threadIdx.x == 0) mailbox[side] = claimed;
    sync_producer();
    return describe(workers(*problem.plan.totals) + mailbox[side]);
  }

 private:
  WorkTile describe(unsigned index) const {
    if (index >= count) return {{}, -1};
    const PrefillPlan& plan = problem.plan;
    const int item = index / problem.kv_heads, kv_head = index % problem.kv_heads;
    const int tile = item - (kForward ? plan.totals->split_items : 0);
    WorkTile work;
    if constexpr (kForward) {
      work = tile < 0 ? part_of_split(item, kv_head) : whole(tile, kv_head);
    } else {
      work = whole(tile, kv_head);
    }
    // Whether a member's row is bad is for its own work to find.
    work.bad = !work.shared && is_bad(problem, plan.pages_needed[work.row], work.span);
    if (work.bad) {
      work.begin = work.end = 0;
      if (threadIdx.x == 0) plan.errors[work.row] = 1;
    }
    return work;
  }

  WorkTile whole(int tile, int kv_head) const {
    constexpr auto kFirst = kHoldsKeys ? &Span::first_key_tile : &Span::first_tile;
    const int row = find_entry<kFirst>(problem.plan.spans, problem.plan.max_batch, tile);
    const Span span = problem.plan.spans[row];
    WorkTile work = {span, row, kv_head, 0, 0, 0, false, false, kRanged, false, -1, 0};
    if constexpr (kHoldsKeys && kRanged) {
      const PrefillPlan& plan = problem.plan;
      const int own = tile - span.first_key_tile;
      const Range queries = range_at(plan.tile_queries + 1ll * row * plan.row_tiles, own);
      work.first = span.begin + own * kHeld;
      work.begin = queries.begin * kGroup, work.end = queries.end * kGroup;
    } else if constexpr (kHoldsKeys) {
      work.first = span.begin + (tile - span.first_key_tile) * kHeld;
      const int last = min(work.first + kHeld, span.length) - 1;
      const int first_new = span.length - span.count;
      const Range queries = problem.mask.queries(work.first, last);
      work.begin = max(queries.begin - first_new, 0) * kGroup;
      work.end = min(queries.end - first_new, span.count) * kGroup;
    } else {
      hold_queries(work, tile - span.first_tile);
    }
    return work;
  }

  WorkTile part_of_split(int item, int kv_head) const {
    const PrefillPlan& plan = problem.plan;
    const Split split =
        plan.splits[find_entry<&Split::first_item>(plan.splits, plan.totals->splits, item)];
    const unsigned within = item - split.first_item, tiles = ceil_div(split.tokens * kGroup, kHeld);
    const int part = within / tiles, row = split.row + kv_head * plan.head_rows;
    const bool shared = split.first_member >= 0;
    WorkTile work = {plan.spans[row], row, kv_head, 0, 0, 0, false, shared, kRanged};
    work.slot = split.slot + part, work.stride = split.stride;
    if (shared) work.span = {split.first_member, split.tokens, split.end, split.begin, 0, 0};
    hold_queries(work, within % tiles);
    if (work.shared) work.begin = 0, work.end = split.end;
    int begin = max(work.begin, split.begin);
    int keys = round_up(ceil_div(max(work.end - begin, 0), split.parts), Config::kStreamed);
    if constexpr (Config::kInvariant) begin = split.begin & -kChunkKeys, keys = kChunkKeys;
    begin += part * keys;
    work.begin = max(max(work.begin, split.begin), begin), work.end = min(work.end, begin + keys);
    return work;
  }

  // Takes a tile of the row's queries, counted from its last, and the keys that they see.
  void hold_queries(WorkTile& work, int tile) const {
    const Span& span = work.span;
    const int queries = span.count * kGroup, first_new = span.length - span.count;
    work.first = (ceil_div(queries, kHeld) - 1 - tile) * kHeld;
    if constexpr (kRanged) {
      const Range keys = work.ranges<Config>().hull(problem.plan.ranges, work.gaps);
      // The snapshot may have nothing of an empty row. To this work, the row begins with its keys.
      if (span.length > 0) work.span.begin = work.begin = keys.begin, work.end = keys.end;
      return;
    }
    const int last = min(work.first + kHeld, queries) - 1;
    work.begin = max(problem.mask.keys(first_new + work.first / kGroup, span.length).begin, 0);
    work.end = problem.mask.keys(first_new + last / kGroup, span.length).end;
    if (Config::kTree && span.count <= problem.tree_tokens) {
      work.begin = span.begin, work.end = span.length;
    }
  }

  const Problem& problem;
  int (&mailbox)[2];
  const unsigned count = items(problem);
  unsigned claimed = 0;
  int side = 0;
};

}  // namespace stepgraph::prefill
