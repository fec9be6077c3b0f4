// The plan of a prefill step: where each row's queries are, and how its tiles are numbered.
// All zeros is the plan with no queries.
#pragma once

#include "../attention/block_table.cuh"
#include "../ranges/ranges.cuh"

namespace stepgraph::prefill {

// A KV head's queries in a row are numbered token * group + head within the group, and are cut
// into tiles in that order. The backward pass also cuts the row's keys into tiles.
struct alignas(8) Span {
  int start;  // of the row's tokens among all tokens
  int count;
  int length;  // -1 if it is out of range
  int begin;   // the first key that any query sees
  int first_tile;
  int first_key_tile;
};

// Queries against the keys [begin, end) of a row, in `parts` parts. Each part of each tile is a
// work item, and these are numbered before the tiles of whole rows. The queries are that row's own,
// or those of all the rows that share the keys as a prefix (mixed/prefixes.cuh).
struct Split {
  int first_item;
  int row;
  int begin;
  int end;
  int parts;
  int tokens;
  int first_member;  // -1 if the queries are the row's own
  int slot;          // of the first token's first partial result; -1 if they go straight to `out`
  int stride;        // from one token's slots to the next one's
  int outer;         // of a prefix: the one that it continues, or -1
};

// A token whose row shares a prefix.
struct alignas(16) Member {
  int row;
  int token;
  int position;
  int slot;  // of its first partial result for that prefix
};

struct Totals {
  int rows;
  int tokens;
  int tiles;
  int key_tiles;
  int broken;        // the starts are missing or out of order, so no token has a row
  unsigned claimed;  // see TileScheduler in scheduler.cuh; 0 between kernels
  int first_spare;   // token that is no row's query. Only a padded q has any before `tokens`
  int room;          // for queries in each row of a padded q, else 0
  int splits;
  int split_items;
  int workers;  // the blocks that take work; 0 for all
  int ranged;   // whether the step has `key_ranges`
};

struct PrefillPlan : BlockTable {
  Span* spans;
  Totals* totals;
  Split* splits;    // optional
  Member* members;  // optional
  int head_rows;    // if not 0, each KV head has rows of its own, this many after the last head's
  int row_tiles;    // of `tile_queries`
  int2* ranges;     // optional: the snapshot of `key_ranges`, by token
  RowRanges* row_ranges;
  int2* tile_queries;  // for a backward pass: [row, tile of keys], the row's queries that see it
};

// With batch invariance a row's keys are cut at the multiples of this, whoever attends to them.
// Each chunk starts a softmax of its own, and the chunks are merged one by one in their order.
constexpr int kChunkKeys = 1024;

// For a whole warp: the last of `count` entries whose `kFirst` is at most `index`.
template <auto kFirst, class Entry>
int find_entry(const Entry* entries, int count, int index) {
  int found = 0, step = 1;
  while (32 * step < count) step *= 32;
#pragma unroll 1
  for (; step; step /= 32) {
    const int probe = found + threadIdx.x % 32 * step;
    const bool before = probe < count && entries[probe].*kFirst <= index;
    found += (__popc(__ballot_sync(kAllLanes, before)) - 1) * step;
  }
  return found;
}

}  // namespace stepgraph::prefill
