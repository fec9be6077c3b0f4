// The mask policy for `key_ranges`, which reads the snapshot that snapshot.cu took of them.
#pragma once

#include "../attention/mask.cuh"

namespace stepgraph::prefill {

// What a plan needs to know of a row's ranges.
struct RowRanges {
  int start;  // of the tokens that were taken for the row's queries
  int count;  // -1 if `key_ranges` does not have them all
  int begin;  // the first key that is seen or new
  int narrowest;
  int widest;
};

// In the snapshot a range lies within its row, and an empty one is {0, 0}.
inline Range range_at(const int2* ranges, int index) {
  const int2 range = ranges[index];
  return {range.x, range.y};
}

// Those of the tokens in a tile of queries.
struct TileRanges {
  int first, count;

  // For a whole warp: the least range that holds them all. It has `gaps`, keys that none of them
  // sees, only if some range fails to touch the one before it.
  Range hull(const int2* ranges, bool& gaps) const {
    Range all = {kMaxInt, 0};
    bool apart = false;
#pragma unroll 2
    for (int i = threadIdx.x % 32; i < count; i += 32) {
      const Range own = range_at(ranges, first + i), last = range_at(ranges, first + max(i - 1, 0));
      if (own.end) all = {min(all.begin, own.begin), max(all.end, own.end)};
      apart |= own.begin > last.end || last.begin > own.end;
    }
    gaps = __any_sync(kAllLanes, apart);
    const int end = __reduce_max_sync(kAllLanes, all.end);
    return {min(__reduce_min_sync(kAllLanes, all.begin), end), end};
  }

  bool any_sees(const int2* ranges, int key) const {
    bool seen = false;
#pragma unroll 2
    for (int i = 0; i < count; ++i) seen |= range_at(ranges, first + i).has(key);
    return seen;
  }
};

}  // namespace stepgraph::prefill
