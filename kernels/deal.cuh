// Deals a step's rows to the groups of split blocks. It takes one block, and a thread reads only
// the rows that equal its index modulo the block's size.
//
// The rows lie end to end on a line, each costing its visible tiles plus `row_cost`, and every
// group gets an equal share of that line.
#pragma once

#include "edges.cuh"
#include "step.cuh"

namespace stepgraph {

struct Dealing {
  int groups;
  int row_cost;     // in tiles
  int least_share;  // in tiles
  int partition;    // the least tokens in a part; 0 cuts rows wherever a share ends
  int most_parts;   // with `partition`: parts grow to stay within this count
};

inline int first_tile_of(const Row& row) { return row.begin / kTileTokens; }
inline int tiles_of(const Row& row) {
  return ceil_div(row.length, kTileTokens) - first_tile_of(row);
}

// With fixed partitions, the cuts depend on the row alone.
inline int part_tokens(const Dealing& rules, const Row& row) {
  const int least = ceil_div(row.length - row.begin, rules.most_parts);
  return least > rules.partition ? round_up(least, kTileTokens) : rules.partition;
}

inline int fixed_parts(const Dealing& rules, const Row& row) {
  return ceil_div(row.length - row.begin, part_tokens(rules, row));
}

inline long long cost_of(const Dealing& rules, const Row& row) {
  if (!row.length) return 0;
  return tiles_of(row) + 1ll * rules.row_cost * (rules.partition ? fixed_parts(rules, row) : 1);
}

struct PlacedRow {
  Row row;
  long long start;  // on the line
  int parts;
  int segment;  // the first of its segments, slots and merge tasks
  int slot;
  int task;
};

// Narrows `segment` to the row's given part, and returns the group that attends to it.
inline int cut(const Dealing& rules, const PlacedRow& placed, int part, long long share,
               Segment& segment) {
  const Row& row = placed.row;
  if (rules.partition) {
    const int tokens = part_tokens(rules, row);
    segment.begin = row.begin + part * tokens;
    segment.end = min(row.length, segment.begin + tokens);
    const long long middle = (2 * part + 1) * cost_of(rules, row) / (2 * placed.parts);
    return min((placed.start + middle) / share, rules.groups - 1ll);
  }
  const long long group = placed.start / share + part;
  const long long tile = first_tile_of(row) + group * share - placed.start;
  segment.begin = max(tile * kTileTokens, 1ll * row.begin);
  segment.end = min((tile + share) * kTileTokens, 1ll * row.length);
  return group;
}

// In shared memory.
template <class Config>
struct Desk {
  PlacedRow placed[Config::kThreads];
  int first[Config::kMostGroups];  // of each group's segments
  int stop[Config::kMostGroups];
  int slots;
  int tasks;
};

// It writes the plan only once the previous kernel has ended, so it may begin beside the plan's
// readers. `row_at` must give an empty row from `rows` on.
template <class Config, class RowAt>
void deal(Desk<Config>& desk, const Plan& plan, const Dealing& rules, int rows, RowAt row_at) {
  constexpr int kThreads = Config::kThreads;
  auto& [placed, first, stop, slots, tasks] = desk;
  const int thread = threadIdx.x;

  // The lengths may be in host memory, so the usual batch reads them only once.
  const Row own = row_at(thread);
  for (int group = thread; group < rules.groups; group += kThreads) {
    first[group] = kLargestInt;
    stop[group] = 0;
  }
  if (thread == 0) slots = tasks = 0;
  long long cost = cost_of(rules, own), total = 0;
  for (int row = thread + kThreads; row < rows; row += kThreads) {
    cost += cost_of(rules, row_at(row));
  }
  const long long own_start = scan<kThreads>(cost, total);
  // A row's fixed cost follows its tiles, and the last row's delays nothing.
  const long long share =
      max((total - rules.row_cost - 1) / rules.groups + 1, 1ll * rules.least_share);

  long long position = 0;
  int segments = 0;
  for (int base = 0; base < rows; base += kThreads) {
    const Row row = base ? row_at(base + thread) : own;
    const long long start =
        rows <= kThreads ? own_start : scan<kThreads>(cost_of(rules, row), position);
    const int parts = !row.length       ? 0
                      : rules.partition ? fixed_parts(rules, row)
                                        : (start + tiles_of(row) - 1) / share - start / share + 1;
    const int earlier = segments;
    placed[thread] = {row, start, parts, scan<kThreads>(parts, segments), -1, 0};
    if (parts > 1) {
      placed[thread].slot = atomicAdd(&slots, parts);
      placed[thread].task = atomicAdd(&tasks, merge_lanes(parts));
    }
    __syncthreads();

    for (int index = earlier + thread; index - thread < segments; index += kThreads) {
      int owner = 0;  // the last row that starts at or before this segment
#pragma unroll
      for (int step = kThreads / 2; step; step /= 2) {
        if (placed[owner + step].segment <= index) owner += step;
      }
      const PlacedRow at = placed[owner];
      const int part = index - at.segment;
      Segment segment = {base + owner, 0, 0, at.row.length, at.row.count, at.slot + part};
      int group = 0;
      if (index < segments) {
        group = cut(rules, at, part, share, segment);
        atomicMin(&first[group], index);
        atomicMax(&stop[group], index + 1);
      }
      __syncthreads();
      const bool opens_share = first[group] == index;
      __syncthreads();
      if (index >= segments) continue;
      wait_for_previous();
      plan.segments[index] = segment;
      if (opens_share) plan.shares[group].first = segment;
      if (at.parts > 1 && part < merge_lanes(at.parts)) {
        plan.tasks[at.task + part] = {segment.row, at.slot, at.parts, part};
      }
    }
  }
  wait_for_previous();
  for (int group = thread; group < rules.groups; group += kThreads) {
    if (stop[group]) {
      plan.shares[group].next = first[group] + 1;
      plan.shares[group].stop = stop[group];
    } else {
      plan.shares[group] = Share{};
    }
  }
  if (thread == 0) *plan.task_count = tasks;
}

}  // namespace stepgraph
