// The forward kernel's producer: claims work, and fills the rings of queries, keys and values.
#pragma once

#include "dequantize.cuh"
#include "forward.cuh"

namespace stepgraph::prefill {

// Where the keys of a work item's tiles are, for the rows that this thread looks up.
template <class S, bool kRanged>
class TileCursor {
 public:
  TileCursor(const Problem& problem, const WorkTile& work)
      : problem(problem),
        row(work.row),
        kv_head(work.kv_head),
        keys{work.span.begin, work.end},
        with_gaps(kRanged && work.gaps ? work.ranges<S>() : TileRanges{}),
        key(S::first_key(work) + S::KeyTile::own_row()) {
    seek();
  }

  // Loads return in order, so the next tile's page is asked for before this tile's rows.
  void advance(const char*& key_row, const char*& value_row) {
    const Slot slot = found();
    key_row = slot.in(problem.k_pages, kv_head);
    if constexpr (!S::kLatent) value_row = slot.in(problem.v_pages, kv_head);
    key += S::kStreamed;
    seek();
  }

  void advance(ScaledRow& key_row, ScaledRow& value_row) {
    const Slot slot = found();
    key_row.scales = locate(problem.k_slot_scales, slot.page, slot.offset, kv_head);
    value_row.scales = locate(problem.v_slot_scales, slot.page, slot.offset, kv_head);
    advance(key_row.elements, value_row.elements);
  }

  // Brings the next tile as far as L2.
  void prefetch() const {
    const char* row = found().in(problem.k_pages, kv_head);
#pragma unroll
    for (int at = 0; at < S::Format::bytes(S::kHeadDim) + 112; at += 128) {
      if (row) prefetch_to_l2(row + min(at, S::Format::bytes(S::kHeadDim) - 1));
    }
    if constexpr (S::kScaled) {
      if (!row) return;
      const Slot slot = found();
      prefetch_to_l2(locate(problem.k_slot_scales, slot.page, slot.offset, kv_head));
      prefetch_to_l2(locate(problem.v_slot_scales, slot.page, slot.offset, kv_head));
      prefetch_to_l2(slot.in(problem.v_pages, kv_head));
    }
  }

 private:
  void seek() {
    bool valid = key < keys.end && (!S::kInvariant || key >= keys.begin);
    if (kRanged && with_gaps.count) valid &= with_gaps.any_sees(problem.plan.ranges, key);
    ahead =
        valid ? problem.plan.slot_of(row, key, S::kListed ? 1 : problem.page_size) : Slot{0, -1};
  }

  // No row vouches for the pages of a shared prefix.
  Slot found() const {
    Slot slot = S::kListed ? ahead.listed(problem.page_size) : ahead;
    if (slot.page >= problem.page_count) slot.offset = -1;
    return slot;
  }

  const Problem& problem;
  const int row, kv_head;
  const Range keys;
  const TileRanges with_gaps;  // none, unless a key may be in none of them
  int key;
  Slot ahead;
};

// The producer's end of a ring of keys or values. 8-bit tiles are copied as they are, and widened
// in place by `finish`, `kLag` fetches later from either ring.
template <class S, int kLag>
class TileRing {
  using Stored = typename S::Stored;
  using Scales = typename S::Format::Scales;
  static constexpr bool kWidens = S::kAligned && !S::kCopied && !S::kScaled;
  static_assert(kLag == 0 || kSame<Scales, NoScales>, "it holds one tile's scales");

 public:
  explicit TileRing(Barriers<S::kStages>& barriers, float* mantissas = nullptr)
      : fetched(barriers), widened(barriers), mantissas(mantissas) {}

  template <class Tile>
  void fetch(bool any, Tile* tiles, const char* row, const PagedView& cache) {
    if constexpr (kWidens) {
      if (any) {
        scales = Scales::of(row);
        tiles[fetched.await_empty()].template fetch_narrow<Stored>(row);
        fetched.advance();
      }
      cute::cp_async_fence();
    } else if (any) {
      tiles[fetched.await_empty()].template load<Stored, S::kAligned>(row, cache);
      S::kCopied ? fetched.publish_copies() : fetched.publish_stores();
    }
  }

  template <class Tile>
  void fetch(bool any, Tile* tiles, ScaledRow row, const PagedView& cache) {
    if (!any) return;
    const int stage = fetched.await_empty();
    float* const own = mantissas ? mantissas + stage * S::kStreamed : nullptr;
    load_scaled<Stored, S::kAligned>(tiles[stage], row, cache, own);
    fetched.publish_stores();
  }

  template <class Tile>
  void finish(bool any, Tile* tiles) {
    if constexpr (kWidens) {
      if (!any) return;
      asm volatile("cp.async.wait_group %0;" ::"n"(kLag) : "memory");
      tiles[widened.position()].template widen<Stored>(scales);
      widened.publish_stores();
    }
  }

 private:
  PipelineState<S::kStages> fetched, widened;
  float* const mantissas;  // of the keys' scales, for each stage
  Scales scales;
};

template <class S, bool kRanged>
void produce(const Problem& problem, ForwardShared<S>& shared) {
  // A tile that waits to be widened holds its stage, so a ring needs a stage more than the lag.
  constexpr int kLag = S::kCopied || S::kScaled || !S::kAligned || S::kLatent ? 0 : S::kStages - 1;
  constexpr int kClaimAhead = 3;  // tiles before the end of the work
  static_assert(kLag <= 2);
  PipelineState<S::kHeldStages> queries(shared.query_barriers);
  TileRing<S, kLag> keys(shared.key_barriers, shared.mantissas), values(shared.value_barriers);
  TileScheduler<S, false, true, kRanged> scheduler(problem, shared.mailbox);
  int index = 0;
  for (WorkTile work = scheduler.first();; work = scheduler.next()) {
    TileCursor<S, kRanged> cursor(problem, work);
    const int tiles = max(ceil_div(work.end - S::first_key(work), S::kStreamed), 0);
    const char* query = nullptr;
    if (tiles)
      query = Query<S::kGroup>(problem, work, work.first + S::QueryTile::own_row()).in(problem.q);
    const int stage = queries.await_empty();
    if (threadIdx.x == 0) shared.work[index] = work;
    index = shared.work_after(index);
    if (tiles) shared.queries[stage].template load<S::kAligned>(query, problem.q);
    queries.publish();
    if (work.row < 0) return;

    // The values run a tile behind the keys, as the consumers take them.
    const auto has = [&](unsigned tile) { return tile < tiles; };
    Either<S::kScaled, ScaledRow, const char*> key_row = {}, value_row = {};
#pragma unroll 1
    for (int tile = 0; tile <= tiles + (kLag > 0); ++tile) {
      const auto behind = value_row;
      if (tile == max(tiles - kClaimAhead, 0)) scheduler.claim();
      if (has(tile)) cursor.advance(key_row, value_row);
      keys.fetch(has(tile), shared.keys, key_row, problem.k_pages);
      if constexpr (S::kPrefetch) cursor.prefetch();
      if constexpr (kLag != 1) keys.finish(has(tile - kLag / 2), shared.keys);
      if constexpr (!S::kLatent) {
        if constexpr (kLag == 1) values.finish(has(tile - 2), shared.values);
        values.fetch(has(tile - 1), shared.values, behind, problem.v_pages);
        if constexpr (kLag != 1) values.finish(has(tile - 1 - kLag / 2), shared.values);
        if constexpr (kLag == 1) keys.finish(has(tile), shared.keys);
      }
    }
  }
}

}  // namespace stepgraph::prefill
