// Plans a step from its lengths. Grid: 1 + up to max_batch blocks.
//
// Block 0 lays the rows end to end on a line, each costing its visible tiles plus `row_cost`, and
// gives every group of split blocks an equal share of that line. The other blocks take a row each:
// they store what changed in its table, and find the highest page that it reads.
#include "table.cuh"

namespace stepgraph {

struct PlanArguments {
  Plan plan;
  Values lengths;  // null: they are in `few_lengths`
  Values counts;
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

struct Row {
  int begin;   // the first token that any query sees
  int length;  // 0 if the row is empty or bad
  int count;
  bool bad;

  int first_tile() const { return begin / kTileTokens; }
  int tiles() const { return ceil_div(length, kTileTokens) - first_tile(); }
};

inline Row read_row(const PlanArguments& args, int row) {
  if (row >= args.rows) return {};
  Values lengths = args.lengths;
  if (!lengths.data) lengths.data = reinterpret_cast<const char*>(args.few_lengths);
  const long long length = load_index(lengths, row), count = load_index(args.counts, row);
  const int* table = args.table.given ? &args.table.rows : args.plan.table_shape;
  const long long room =
      row < table[0] ? min(1ll * table[1] * args.page_size, 1ll * args.max_length) : 0;
  if (length < 0 || length > room || count < 0 || count > args.query_tokens) return {0, 0, 0, true};
  if (length == 0 || count == 0) return {};
  return {int(max(0ll, length - count + 1 - args.window)), int(length), int(count), false};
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
  return row.tiles() + 1ll * args.row_cost * (args.partition ? fixed_parts(args, row) : 1);
}

// Returns `running` plus the values of lower threads, and adds all threads' values to `running`.
template <int kThreads, class T>
T scan(T value, T& running) {
  __shared__ T warp_sums[kThreads / 32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  T through = value;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const T lower = __shfl_up_sync(kAllLanes, through, distance);
    if (lane >= distance) through += lower;
  }
  __syncthreads();
  if (lane == 31) warp_sums[warp] = through;
  __syncthreads();
  T before = running + through - value;
#pragma unroll
  for (int other = 0; other < kThreads / 32; ++other) {
    if (other < warp) before += warp_sums[other];
    running += warp_sums[other];
  }
  return before;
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
  const long long tile = row.first_tile() + group * share - placed.start;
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
                                       : (start + row.tiles() - 1) / share - start / share + 1;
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

template <int kThreads>
void prepare_rows(const PlanArguments& args) {
  constexpr int kLeader = kThreads - 1;  // the least likely to have table entries to store
  __shared__ Row row;
  __shared__ unsigned needed;
  const Plan& plan = args.plan;
  for (int index = blockIdx.x - 1; index < plan.max_batch; index += gridDim.x - 1) {
    if (threadIdx.x == kLeader) {
      row = read_row(args, index);
      needed = 0;
    }
    unsigned* pages = plan.table + 1ll * index * plan.columns;
    store_row<kThreads>(args.table, index, pages);
    __syncthreads();
    const int stop = ceil_div(row.length, args.page_size);
    unsigned highest = 0;
#pragma unroll 8
    for (int column = row.begin / args.page_size + threadIdx.x; column < stop; column += kThreads) {
      highest = max(highest, pages[column] + 1);
    }
    highest = __reduce_max_sync(kAllLanes, highest);
    if (threadIdx.x % 32 == 0) atomicMax(&needed, highest);
    __syncthreads();
    if (threadIdx.x == kLeader) {
      plan.pages_needed[index] = row.bad ? kBadRow : needed;
      if (row.bad) plan.errors[index] = 1;
    }
  }
}

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, 2)
    plan(const __grid_constant__ PlanArguments args) {
  if (blockIdx.x == 0) return deal<Config::kThreads, Config::kMostGroups>(args);
  if (blockIdx.x == 1 && threadIdx.x == 0) {
    if (args.progress) *args.progress = args.position;
    if (args.table.given) {
      args.plan.table_shape[0] = args.table.rows;
      args.plan.table_shape[1] = args.table.width;
    }
  }
  prepare_rows<Config::kThreads>(args);
}

}  // namespace stepgraph
