// Reads a step's starts and lengths into spans, and numbers their tiles.
#pragma once

#include "../attention/step.cuh"
#include "plan.cuh"

namespace stepgraph::prefill {

struct GivenRanges {
  TensorView pairs;  // with first and end for the element
  int kind;
  int tokens;
};

struct PrefillPlanArguments : StepParams {
  PrefillPlan plan;
  int* snapshot;  // optional: the lengths for an even q that comes later. With starts, none fits
  int max_tokens;
  int even_rows;  // -1, or q is [even_rows, even_tokens, ...] and there are no starts
  int even_tokens;
  int one_query;  // without starts or an even q, each row has one query
  int room;       // if not 0, q is padded to this many tokens a row, and `queries` are counts
  int own_pages;  // row r has page r alone, as in a batch that is not paged
  int group;
  int tile_queries;
  int tile_keys;           // 0 if there is no backward pass
  int ranged;              // whether a snapshot of `key_ranges` was just taken
  const Totals* owner;     // of a second plan: those of the first, which say that instead
  GivenRanges key_ranges;  // for ranges/snapshot.cu
};

inline bool is_ranged(const PrefillPlanArguments& args) {
  return args.owner ? args.owner->ranged : args.ranged;
}

// -1 if it is missing or out of range.
inline int read_start(const PrefillPlanArguments& args, int row) {
  if (args.room) return row * args.room;
  if (args.even_rows >= 0) return min(row, args.even_rows) * args.even_tokens;
  if (!args.queries.data) return args.one_query ? min(row, args.rows) : args.rows ? -1 : 0;
  const long long start = load_index(args.queries, min(row, args.rows));
  return start < 0 || start > args.max_tokens || (row == 0 && start) ? -1 : start;
}

// A `count` of -1 breaks the step.
inline Span read_given_span(const PrefillPlanArguments& args, int row) {
  const int start = read_start(args, row), stop = read_start(args, row + 1);
  int length = read_length(args, row);
  if (args.room) {
    const long long count = row < args.rows ? load_index(args.queries, row) : 0;
    if (count < 0 || count > args.room) length = -1;
    return {start, length > 0 ? int(count) : 0, length};
  }
  if (args.even_rows >= 0 && row >= args.even_rows && length) length = -1;
  return {start, start < 0 || stop < start ? -1 : stop - start, length};
}

// A row is bad if the snapshot of `key_ranges` is not of its queries.
inline Span read_span(const PrefillPlanArguments& args, int row) {
  Span span = read_given_span(args, row);
  span.begin = key_span(span.length, max(span.count, 0), args.window).begin;
  if (is_ranged(args) && span.length > 0 && span.count > 0) {
    const RowRanges own = args.plan.row_ranges[row];
    const bool fits = own.start == span.start && own.count == span.count;
    span.begin = fits ? own.begin : 0;
    if (!fits) span.length = -1;
  }
  return span;
}

inline KeySpan keys_of(const Span& span) {
  if (span.length <= 0 || span.count <= 0) return {0, 0, 0, span.length < 0};
  return {span.begin, span.length, span.count, false};
}

inline KeySpan read_row(const PrefillPlanArguments& args, int row) {
  return keys_of(read_span(args, row));
}

template <int kThreads>
void prepare_prefill_rows(const PrefillPlanArguments& args, int block) {
  if (args.own_pages && threadIdx.x == 0) {
    for (int row = block; row < args.plan.max_batch; row += gridDim.x - 1)
      args.plan.table[row] = row;
  }
  prepare_rows<kThreads>(args, block);
}

template <int kThreads>
void number_tiles(const PrefillPlanArguments& args) {
  __shared__ int first_padding;
  const PrefillPlan& plan = args.plan;
  if (threadIdx.x == 0) first_padding = kMaxInt;
  int tiles = 0, key_tiles = 0;
  bool broken = false;
  for (int base = 0; base < plan.max_batch; base += kThreads) {
    const int index = base + threadIdx.x;
    Span span = index < plan.max_batch ? read_span(args, index) : Span{};
    broken |= span.count < 0;
    const int count = max(span.count, 0);
    const KeySpan row = keys_of(span);
    const int keys = row.length - row.begin;
    span.first_tile = scan<kThreads>(ceil_div(count * args.group, args.tile_queries), tiles);
    span.first_key_tile =
        scan<kThreads>(args.tile_keys ? ceil_div(keys, args.tile_keys) : 0, key_tiles);
    if (index >= plan.max_batch) continue;
    plan.spans[index] = span;
    if (count < args.room) atomicMin(&first_padding, span.start + count);
    if (args.snapshot)
      args.snapshot[index] = args.queries.data && index < args.rows ? -1 : span.length;
  }
  broken = __syncthreads_or(broken);
  if (threadIdx.x > 0) return;
  const int tokens = read_start(args, plan.max_batch);
  Totals totals = {args.rows, tokens, tiles, key_tiles, 0, 0, min(first_padding, tokens),
                   args.room};
  if (broken) totals = {args.rows, 0, 0, 0, 1};
  totals.ranged = is_ranged(args);
  *plan.totals = totals;
}

}  // namespace stepgraph::prefill
