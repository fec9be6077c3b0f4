// Plans a step from its lengths. Grid: 1 + up to max_batch blocks.
//
// Block 0 lays the rows end to end on a line, each costing its visible tiles plus `row_cost`, and
// gives every group of split blocks an equal share of that line. The other blocks prepare a row
// each.
#include "step.cuh"

namespace stepgraph {

struct PlanArguments {
  Plan plan;
  Values lengths;       // null: they are in `few_lengths`
  Values queries;       // how many each row has
  long long* progress;  // host memory that learns of this kernel's start, or null
  long long position;   // what it learns
  int rows;
  int max_length;
  int page_size;
  int window;
  int query_tokens;
  int groups;
  int row_cost;     // in tiles
  int least_share;  // in tiles
  int partition;    // the least tokens in a part; 0 cuts rows wherever a share ends
  int most_parts;   // with `partition`: parts grow to stay within this count
  int few_lengths[256];
  TableChange table;
};

inline Row read_row(const PlanArguments& args, int row) {
  if (row >= args.rows) return {};
  const long long count = load_index(args.queries, row);
  const int length = read_length(args, row);
  return visible_row(count < 0 || count > args.query_tokens ? -1 : length, count, args.window);
}

inline int first_tile_of(const Row& row) { return row.begin / kTileTokens; }
inline int tiles_of(const Row& row) {
  return ceil_div(row.length, kTileTokens) - first_tile_of(row);
}

// With fixed partitions, the cuts depend on the row alone.
inline int part_tokens(const PlanArguments& args, const Row& row) {
  const int least = ceil_div(row.length - row.begin, args.most_parts);
  return least > args.partition ? round_up(least, kTileTokens) : args.partition;
}

inline int fixed_parts(const PlanArguments& args, const Row& row) {
  return ceil_div(row.length - row.begin, part_tokens(args, row));
}

inline long long cost_of(const PlanArguments& args, const Row& row) {
  if (!row.length) return 0;
  return tiles_of(row) + 1ll * args.row_cost * (args.partition ? fixed_parts(args, row) : 1);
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
inline int cut(const PlanArguments& args, const PlacedRow& placed, int part, long long share,
               Segment& segment) {
  const Row& row = placed.row;
  if (args.partition) {
    const int tokens = part_tokens(args, row);
    segment.begin = row.begin + part * tokens;
    segment.end = min(row.length, segment.begin + tokens);
    const long long middle = (2 * part + 1) * cost_of(args, row) / (2 * placed.parts);
    return min((placed.start + middle) / share, args.groups - 1ll);
  }
  const long long group = placed.start / share + part;
  const long long tile = first_tile_of(row) + group * share - placed.start;
  segment.begin = max(tile * kTileTokens, 1ll * row.begin);
  segment.end = min((tile + share) * kTileTokens, 1ll * row.length);
  return group;
}

template <int kThreads, int kMostGroups>
void deal(const PlanArguments& args) {
  __shared__ PlacedRow placed[kThreads];
  __shared__ int first[kMostGroups], stop[kMostGroups], slots, tasks;
  const Plan& plan = args.plan;
  const int thread = threadIdx.x;

  // The lengths may be in host memory, so the usual batch reads them only once.
  const Row own = read_row(args, thread);
  for (int group = thread; group < args.groups; group += kThreads) {
    first[group] = kLargestInt;
    stop[group] = 0;
  }
  if (thread == 0) slots = tasks = 0;
  long long cost = cost_of(args, own), total = 0;
  for (int row = thread + kThreads; row < args.rows; row += kThreads) {
    cost += cost_of(args, read_row(args, row));
  }
  const long long own_start = scan<kThreads>(cost, total);
  // A row's fixed cost follows its tiles, and the last row's delays nothing.
  const long long share =
      max((total - args.row_cost - 1) / args.groups + 1, 1ll * args.least_share);

  long long position = 0;
  int segments = 0;
  for (int base = 0; base < args.rows; base += kThreads) {
    const Row row = base ? read_row(args, base + thread) : own;
    const long long start =
        args.rows <= kThreads ? own_start : scan<kThreads>(cost_of(args, row), position);
    const int parts = !row.length      ? 0
                      : args.partition ? fixed_parts(args, row)
                                       : (start + tiles_of(row) - 1) / share - start / share + 1;
    const int earlier = segments;
    placed[thread] = {row, start, parts, scan<kThreads>(parts, segments), -1, 0};
    if (parts > 1) {
      placed[thread].slot = atomicAdd(&slots, parts);
      placed[thread].task = atomicAdd(&tasks, merge_lanes(parts));
    }
    __syncthreads();

    for (int index = earlier + thread; index < segments; index += kThreads) {
      int owner = 0;  // the last row that starts at or before this segment
#pragma unroll
      for (int step = kThreads / 2; step; step /= 2) {
        if (placed[owner + step].segment <= index) owner += step;
      }
      const PlacedRow at = placed[owner];
      const int part = index - at.segment;
      Segment segment = {base + owner, 0, 0, at.row.length, at.row.count, at.slot + part};
      const int group = cut(args, at, part, share, segment);
      plan.segments[index] = segment;
      atomicMin(&first[group], index);
      atomicMax(&stop[group], index + 1);
      if (at.parts > 1 && part < merge_lanes(at.parts)) {
        plan.tasks[at.task + part] = {segment.row, at.slot, at.parts, part};
      }
    }
  }
  __syncthreads();
  for (int group = thread; group < args.groups; group += kThreads) {
    plan.shares[group] =
        stop[group] ? Share{plan.segments[first[group]], first[group] + 1, stop[group]} : Share{};
  }
  if (thread == 0) *plan.task_count = tasks;
}

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, 2)
    plan(const __grid_constant__ PlanArguments args) {
  if (blockIdx.x == 0) return deal<Config::kThreads, Config::kMostGroups>(args);
  prepare_rows<Config::kThreads>(args);
}

}  // namespace stepgraph
