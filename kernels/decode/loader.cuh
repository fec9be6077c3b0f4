// Fills a team's ring with its tiles, in order, running ahead of the MMAs and across segments,
// so that memory stays busy while a row is being finished.
#pragma once

#include "split_kv.cuh"

namespace stepgraph::decode {

// A worker's segments after its first, held one a lane.
// An SM's loads return in order, so any load in the main loop waits for all the pages in
// flight, and the ring drains. Hence segments, page ids and queries are all fetched well ahead.
template <class S>
class Segments {
 public:
  Segments(const Plan& plan, const Share& share) : stop(share.stop), all(plan.segments) {
    hold_from(share.next);
  }

  // For the whole warp.
  Segment operator[](int index) const {
    const unsigned holder = index - base;
    if (S::kCrowded || holder >= 32) return all[index];
    const auto from_holder = [=](int field) { return __shfl_sync(kAllLanes, field, holder); };
    // The compiler keeps a shuffle, and the register that it reads, even if the result is unused.
    // Wide heads have no registers for what can be loaded together with the segment's queries.
    return {from_holder(held.row),
            from_holder(held.begin),
            from_holder(held.end),
            from_holder(held.length),
            S::kWide ? all[index].count : from_holder(held.count),
            S::kWide ? all[index].slot : from_holder(held.slot),
            S::kRagged ? from_holder(held.token) : 0};
  }

  // Those before `index` will not be asked for again.
  void drop_before(int index) {
    if (index - base >= 24) hold_from(index);
  }

  const int stop;

 private:
  void hold_from(int index) {
    base = index;
    if (!S::kCrowded && index < stop) held = all[min(index + int(threadIdx.x % 32), stop - 1)];
  }

  const Segment* const all;
  int base;
  Segment held = {};
};

template <class S>
class Loader {
  using Stored = typename S::Stored;
  using KeyTile = typename S::KeyTile;
  using ValueTile = typename S::ValueTile;
  static constexpr unsigned kPageSize = S::kPageSize;
  // Aligned spans of this many tokens never cross a page. A lane looks up the page of one.
  static constexpr unsigned kSpan = (kPageSize | kTileTokens) & -(kPageSize | kTileTokens);
  static constexpr unsigned kTileSpans = kTileTokens / kSpan;
  static constexpr int kRunTiles = 32 / kTileSpans;

  // Up to kRunTiles of the team's tiles, from token `first` on, in the segment [begin, end).
  struct Run {
    int first, begin, end;
    unsigned page;
  };

 public:
  Loader(const SplitArguments& args, const ThreadCoord<S>& coord, const Share& share,
         const Segments<S>& segments)
      : args(args), coord(coord), segments(segments), next(share.next) {
    enter(share.first);
    look_ahead();
    keys = origin<KeyTile>(args.k_pages);
    asm("" : "+l"(keys));  // else the compiler works it out again for each tile
    if constexpr (!S::kLatent) {
      values = origin<ValueTile>(args.v_pages);
      asm("" : "+l"(values));
    }
    if constexpr (S::kScaled) {
      const int token = kTileSpans == 1 ? coord.thread % kTileTokens : 0;
      key_scales = locate(args.k_slot_scales, 0, token, coord.kv_head);
      value_scales = locate(args.v_slot_scales, 0, token, coord.kv_head);
      asm("" : "+l"(key_scales), "+l"(value_scales));
    }
  }

  // Starts loading the next tile, if there is one. Either way it is one cp.async group.
  void load(char* stage) {
    if (run.first >= run.end || tile == kRunTiles) {
      // A plain copy of the page would be scheduled after the next lookup, and wait for it.
      run = {ahead.first, ahead.begin, ahead.end, __shfl_sync(kAllLanes, ahead.page, coord.lane)};
      tile = 0;
      ahead.first += kRunTiles * coord.kTileStep;
      look_ahead();
    }
    if (run.first < run.end) {
      const unsigned first_page = page_of(0);
      stage = per_lane(stage);
      copy<KeyTile>(stage, keys, args.k_pages, first_page);
      if constexpr (!S::kLatent) {
        copy<ValueTile>(stage + S::kValueOffset, values, args.v_pages, first_page);
      }
      if constexpr (S::kScaled) copy_scales(stage, first_page);
      run.first += coord.kTileStep;
      ++tile;
    }
    cute::cp_async_fence();
  }

 private:
  void enter(const Segment& segment) {
    row = segment.row;
    ahead.first = coord.first_tile(segment.begin);
    ahead.begin = segment.begin;
    ahead.end = segment.end;
  }

  // Moves `ahead` on to a segment in which the team has a tile left, and asks for its pages.
  void look_ahead() {
    while (ahead.first >= ahead.end) {
      if (next >= segments.stop) return;
      enter(segments[next++]);
    }
    const int token =
        ahead.first + coord.lane / kTileSpans * coord.kTileStep + coord.lane % kTileSpans * kSpan;
    const int position = min(max(token, ahead.begin), ahead.end - 1);
    ahead.page = args.plan.slot_of(row, position, kPageSize).page;
  }

  unsigned page_of(unsigned within) const {
    return __shfl_sync(kAllLanes, run.page, tile * kTileSpans + within / kSpan);
  }

  // The part of this thread's addresses that is the same for every tile.
  template <class Tile>
  const char* origin(const PagedView& cache) const {
    const char* head = cache.data + coord.kv_head * cache.head;
    if constexpr (S::kLayout == kStrided) return cache.data;
    if constexpr (kTileSpans == 1) head += Tile::token(coord.thread, 0) * cache.token;
    return head + Tile::first_chunk(cache, coord.thread);
  }

  template <class Tile>
  void copy(char* target, const char* source, const PagedView& cache, unsigned first_page) const {
    const Range valid = {run.begin - run.first, run.end - run.first};
    if constexpr (S::kLayout == kStrided) {
      constexpr int kCount = kTileTokens * Tile::kPaddedDim;  // whole warps
#pragma unroll 4
      for (int i = coord.thread; i < kCount; i += S::kTeamThreads) {
        const int within = i / Tile::kPaddedDim, element = i % Tile::kPaddedDim;
        const unsigned page = page_of(within), slot = (run.first + within) % kPageSize;
        const bool live = valid.has(within) && element < Tile::kDim && page < args.page_count;
        *reinterpret_cast<Stored*>(target + Tile::offset(within, element)) =
            live ? *locate<Stored>(cache, page, slot, coord.kv_head, element) : Stored(0.f);
      }
    } else {
      if constexpr (kTileSpans == 1) {
        source += first_page * cache.page;
        if constexpr (kPageSize > kTileTokens) source += run.first % kPageSize * cache.token;
      }
#pragma unroll
      for (int lookup = 0; lookup < Tile::kLookups; ++lookup) {
        const int within = Tile::token(coord.thread, lookup);
        const unsigned page = kTileSpans == 1 ? first_page : page_of(within);
        const long long offset =
            kTileSpans == 1 ? Tile::token(0, lookup) * cache.token
                            : page * cache.page + (run.first + within) % kPageSize * cache.token;
        const bool live = within + Tile::kChunkTokens > valid.begin && within < valid.end &&
                          page < args.page_count;
        Tile::copy(target, source + offset, cache, coord.thread, lookup, live);
      }
    }
  }

  // They travel with their tile, since a load of their own would drain the ring.
  void copy_scales(char* stage, unsigned first_page) const {
    const int within = coord.thread % kTileTokens;
    const unsigned page = kTileSpans == 1 ? first_page : page_of(within);
    const unsigned slot =
        kPageSize == kTileTokens ? 0 : (run.first + (kTileSpans == 1 ? 0 : within)) % kPageSize;
    const bool live = Range{run.begin, run.end}.has(run.first + within) && page < args.page_count;
    const auto start = [&](auto tile, int offset, const char* source, const ScaleView& scales) {
      tile.template copy<S::kTeamThreads, S::kLayout != kStrided>(
          stage + offset, source + page * scales.page + slot * scales.token, coord.thread, live);
    };
    start(typename S::KeyScales(), S::kKeyScales, key_scales, args.k_slot_scales);
    if constexpr (!S::kLatent) {
      start(typename S::ValueScales(), S::kValueScales, value_scales, args.v_slot_scales);
    }
  }

  const SplitArguments& args;
  const ThreadCoord<S>& coord;
  const Segments<S>& segments;
  int next, row;  // `row` is that of `ahead`
  Run run = {}, ahead = {};
  int tile = 0;  // in `run`
  const char *keys, *values, *key_scales, *value_scales;
};

}  // namespace stepgraph::decode
