// The stream-K scheduler: divides a step's rows among the workers (plan.cuh). It takes one block,
// and a thread reads only the rows that equal its index modulo the block's size.
//
// The rows lie end to end on a line, each costing its visible tiles plus `row_cost`, and every
// worker gets an equal share of that line.
#pragma once

#include "../attention/step.cuh"
#include "../common/pdl.cuh"
#include "plan.cuh"

namespace stepgraph::decode {

struct SchedulerParams {
  int workers;
  int row_cost;   // in tiles
  int min_share;  // in tiles
  int partition;  // the fewest tokens in a part; 0 splits rows wherever a share ends
  int max_parts;  // with `partition`: parts grow to stay within this count
};

inline int first_tile_of(const KeySpan& row) { return row.begin / kTileTokens; }
inline int tiles_of(const KeySpan& row) {
  return ceil_div(row.length, kTileTokens) - first_tile_of(row);
}

// With fixed partitions, the splits depend on the row alone.
inline int part_tokens(const SchedulerParams& params, const KeySpan& row) {
  const int least = ceil_div(row.length - row.begin, params.max_parts);
  return least > params.partition ? round_up(least, kTileTokens) : params.partition;
}

inline int fixed_parts(const SchedulerParams& params, const KeySpan& row) {
  return ceil_div(row.length - row.begin, part_tokens(params, row));
}

inline long long cost_of(const SchedulerParams& params, const KeySpan& row) {
  if (!row.length) return 0;
  return tiles_of(row) + 1ll * params.row_cost * (params.partition ? fixed_parts(params, row) : 1);
}

struct ScheduledRow {
  KeySpan row;
  long long start;  // on the line
  int parts;
  int segment;  // the first of its segments, slots and merge tasks
  int slot;
  int task;
  int earlier;  // slots before its own
};

// Narrows `segment` to the row's given part, and returns the worker that attends to it.
inline int split_row(const SchedulerParams& params, const ScheduledRow& scheduled, int part,
                     long long share, Segment& segment) {
  const KeySpan& row = scheduled.row;
  if (params.partition) {
    const int tokens = part_tokens(params, row);
    segment.begin = row.begin + part * tokens;
    segment.end = min(row.length, segment.begin + tokens);
    const long long middle = (2 * part + 1) * cost_of(params, row) / (2 * scheduled.parts);
    return min((scheduled.start + middle) / share, params.workers - 1ll);
  }
  const long long worker = scheduled.start / share + part;
  const long long tile = first_tile_of(row) + worker * share - scheduled.start;
  segment.begin = max(tile * kTileTokens, 1ll * row.begin);
  segment.end = min((tile + share) * kTileTokens, 1ll * row.length);
  return worker;
}

// In shared memory.
template <class Config>
struct SchedulerStorage {
  ScheduledRow scheduled[Config::kThreads];
  int first[Config::kMaxWorkers];  // of each worker's segments
  int stop[Config::kMaxWorkers];
  int slots;
  int tasks;
};

// It writes the plan only once the previous kernel has ended, so it may begin beside the plan's
// readers. `row_at` must give an empty row from `rows` on. It completes the RowSlots of the first
// `sharing_rows`.
template <bool kRagged = false, class Config, class RowAt>
void schedule_stream_k(SchedulerStorage<Config>& storage, const Plan& plan,
                       const SchedulerParams& params, int rows, RowAt row_at,
                       RowSlots* row_slots = nullptr, int sharing_rows = 0) {
  constexpr int kThreads = Config::kThreads;
  auto& [scheduled, first, stop, slots, tasks] = storage;
  const int thread = threadIdx.x;

  // The lengths may be in host memory, so the usual batch reads them only once.
  const KeySpan own = row_at(thread);
  for (int worker = thread; worker < params.workers; worker += kThreads) {
    first[worker] = kMaxInt;
    stop[worker] = 0;
  }
  if (thread == 0) slots = tasks = 0;
  long long cost = cost_of(params, own), total = 0;
  for (int row = thread + kThreads; row < rows; row += kThreads) {
    cost += cost_of(params, row_at(row));
  }
  const long long own_start = scan<kThreads>(cost, total);
  // A row's fixed cost follows its tiles, and the last row's delays nothing.
  const long long share =
      max((total - params.row_cost - 1) / params.workers + 1, 1ll * params.min_share);

  long long position = 0;
  int segments = 0;
  for (int base = 0; base < rows; base += kThreads) {
    const KeySpan row = base ? row_at(base + thread) : own;
    const long long start =
        rows <= kThreads ? own_start : scan<kThreads>(cost_of(params, row), position);
    const int parts = !row.length        ? 0
                      : params.partition ? fixed_parts(params, row)
                                         : (start + tiles_of(row) - 1) / share - start / share + 1;
    const int earlier = segments;
    const bool shares = kRagged && parts && base + thread < sharing_rows;
    const int before = shares ? row_slots[base + thread].earlier : 0, all = before + parts;
    scheduled[thread] = {row, start, parts, scan<kThreads>(parts, segments), -1, 0, before};
    if (all > 1) {
      scheduled[thread].slot = atomicAdd(&slots, all);
      scheduled[thread].task = atomicAdd(&tasks, merge_lanes(all));
    }
    if (before) row_slots[base + thread] = {before, scheduled[thread].slot, all};
    __syncthreads();

    for (int index = earlier + thread; index - thread < segments; index += kThreads) {
      int owner = 0;  // the last row that starts at or before this segment
#pragma unroll
      for (int step = kThreads / 2; step; step /= 2) {
        if (scheduled[owner + step].segment <= index) owner += step;
      }
      const ScheduledRow at = scheduled[owner];
      const int part = index - at.segment, before = kRagged ? at.earlier : 0;
      Segment segment = {base + owner, 0, 0, at.row.length, at.row.count, at.slot + before + part};
      int worker = 0;
      if (index < segments) {
        worker = split_row(params, at, part, share, segment);
        atomicMin(&first[worker], index);
        atomicMax(&stop[worker], index + 1);
      }
      __syncthreads();
      const bool opens_share = first[worker] == index;
      __syncthreads();
      if (index >= segments) continue;
      wait_for_previous();
      if constexpr (kRagged) segment.token = plan.token_ends[segment.row] - 1;
      plan.segments[index] = segment;
      if (opens_share) plan.shares[worker].first = segment;
      const int all = before + at.parts, slices = all > 1 ? merge_lanes(all) : 0;
#pragma unroll 1
      for (int slice = part; slice < slices; slice += at.parts) {
        plan.tasks[at.task + slice] = {segment.row, at.slot, all, slice, segment.token};
      }
    }
  }
  wait_for_previous();
  for (int worker = thread; worker < params.workers; worker += kThreads) {
    if (stop[worker]) {
      plan.shares[worker].next = first[worker] + 1;
      plan.shares[worker].stop = stop[worker];
    } else {
      plan.shares[worker] = Share{};
    }
  }
  if (thread == 0) *plan.task_count = tasks;
}

}  // namespace stepgraph::decode
