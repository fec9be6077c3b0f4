// The plan of a step: written by plan.cu or steer.cu, read by every layer's split and merge.
// All zeros is the plan in which every row is empty.
#pragma once

#include "../attention/block_table.cuh"

namespace stepgraph::decode {

constexpr int kTileTokens = 16;  // tiles start at multiples of this in each row

// Tokens [begin, end) of one row, which one block attends to for each KV head.
struct alignas(8) Segment {
  int row;
  int begin;
  int end;
  int length;  // of the whole row
  int count;   // of the row's queries
  int slot;    // of the partial result in the workspace; -1 if the row is not split
  int token;   // in a ragged q, that of the row's one query; else 0
};

// What one worker, a block for each KV head, does. `first` is a copy, to save a dependent load.
// A block reads it in several loads, one after another, before it can ask for a page. So all but
// `first.token` must lie in one 32-byte sector, or a later load misses the cache again.
struct alignas(32) Share {
  int next;  // those after `first` are segments[next, stop)
  int stop;
  Segment first;  // `end` is 0 if the worker has nothing to do
};

// One of merge_lanes(parts) slices of the columns of a row that was split.
struct alignas(16) MergeTask {
  int row;
  int slot;  // the first of `parts` adjacent slots, in token order
  int parts;
  int slice;
  int token;  // in a ragged q, that of the one query; else 0
};

struct Plan : BlockTable {
  Share* shares;
  Segment* segments;
  MergeTask* tasks;
  int* task_count;
  // Only for a ragged q. Per row: one more than its token, or 0 if it is not one of this plan's.
  int* token_ends;
};

// The partial results of a row that shares a prefix: `earlier` ones, which another kernel writes,
// and then its own.
struct RowSlots {
  int earlier;
  int first;
  int count;
};

// Only a call knows how many pages its cache has, and how many rows its q. A ragged q has
// tokens instead, and `row` is then a token.
inline bool is_bad(unsigned pages_needed, int row, int page_count, int batch) {
  return pages_needed > page_count || (pages_needed && row >= batch);
}

// A merging lane loads this many parts at once.
constexpr int kPartsPerLane = 4;

// Lanes that share a row's parts. It depends on `parts` alone, and so does the order of the sum.
// An `ordered` merge takes them one after another.
inline int merge_lanes(int parts, bool ordered = false) {
  return ordered ? 1 : min(32, 1 << (32 - __clz(ceil_div(parts, kPartsPerLane) - 1)));
}

}  // namespace stepgraph::decode
