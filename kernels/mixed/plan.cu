// Plans a mixed step. Grid: 1 + up to max_batch blocks.
//
// One block finds the shared prefixes, gives the rows of one query to decode's stream-K scheduler
// and all else to the prefill kernel, and balances the two. The other blocks prepare a row each.
#include "../decode/scheduler.cuh"
#include "prefixes.cuh"

namespace stepgraph::mixed {

using decode::Plan;
using decode::SchedulerParams;
using prefill::PrefillPlanArguments;
using prefill::Span;

struct MixedPlanArguments : PrefillPlanArguments {
  Plan stream;  // of the rows that decode's kernel takes
  SchedulerParams scheduler;
  Costs costs;
  Sharing sharing;
  int streams;  // whether that kernel runs at all
  int causal;
};

template <class Config>
class Planner {
  static constexpr int kThreads = Config::kThreads;

 public:
  explicit Planner(const MixedPlanArguments& args)
      : args(args), plan(args.plan), rows(args.plan.totals->broken ? 0 : args.rows) {}

  void run() {
    __shared__ decode::SchedulerStorage<Config> storage;
    if (args.sharing.posts) {
      shared = PrefixFinder<kThreads>(args, args.sharing, args.costs).run(rows < args.rows);
    }
    const Choice choice = balance();
    number_prefixes(choice);
    SchedulerParams params = args.scheduler;
    params.workers = choice.workers;
    for (int idle = choice.workers + threadIdx.x; idle < args.scheduler.workers; idle += kThreads) {
      args.stream.shares[idle] = {};
    }
    if (args.streams) {
      decode::schedule_stream_k<true>(
          storage, args.stream, params, rows, [&](int row) { return streamed(row); },
          args.sharing.slots, sharing_rows());
      __syncthreads();
      slots = storage.slots, tasks = storage.tasks;
    }
    number_rows(choice);
    place_members();
    if (threadIdx.x > 0) return;
    Totals& totals = *plan.totals;
    totals.tiles = tiles, totals.splits = splits, totals.split_items = items;
    totals.workers = choice.blocks;
    *args.stream.task_count = tasks;
  }

 private:
  using Totals = prefill::Totals;

  int sharing_rows() const { return shared.prefixes ? min(rows, kSharingRows) : 0; }
  RowPrefix prefix_of(int row) const {
    return row < sharing_rows() ? args.sharing.prefixes[row] : RowPrefix{0, -1};
  }

  // Its `begin` is past any shared prefix.
  Span own_span(int row) const {
    Span span = row < rows ? plan.spans[row] : Span{};
    span.begin = max(span.begin, prefix_of(row).keys);
    return span;
  }
  // Decode's kernel takes a query whose keys run to the end of its row.
  bool is_streamed(int row, const Span& span) const {
    if (!args.streams || span.count != 1) return false;
    return !ranged || span.length <= 0 || plan.row_ranges[row].widest == span.length - span.begin;
  }

  KeySpan streamed(int row) const {
    const Span span = own_span(row);
    if (!is_streamed(row, span) || span.length <= 0) return {};
    return {span.begin, span.length, 1, false};
  }

  int tiles_of(int tokens) const { return ceil_div(tokens * args.group, args.tile_queries); }

  TiledRow tiled(int row, const Span& span) const {
    if (is_streamed(row, span) || !span.count) return {};
    const int length = max(span.length, 0), keys = length - span.begin;
    const int tile_tokens = min(ceil_div(args.tile_queries, args.group), span.count);
    int most = args.causal ? min(keys, args.window + tile_tokens) : keys;
    int fewest = args.causal ? max(length - span.count + tile_tokens, 0) : most;
    if (ranged && length) {
      const prefill::RowRanges own = plan.row_ranges[row];
      most = min(keys, own.widest + tile_tokens), fewest = own.narrowest + tile_tokens;
    }
    const int chunks = args.costs.fewest_parts(span.begin, length);
    return {span.count, tiles_of(span.count),   min(fewest, most), most, keys,
            chunks,     prefix_of(row).keys > 0};
  }

  TiledRow tiled(const Split& prefix) const {
    const int keys = prefix.end - prefix.begin;
    const int chunks = args.costs.fewest_parts(prefix.begin, prefix.end);
    return {prefix.tokens, tiles_of(prefix.tokens), keys, keys, keys, chunks, true};
  }

  Choice balance() const {
    __shared__ TiledRow sample[kThreads];
    int count = shared.prefixes;
    if (threadIdx.x < count) sample[threadIdx.x] = tiled(plan.splits[threadIdx.x]);
    long long own_keys = 0, keys = 0;
    for (int base = 0; base < plan.max_batch; base += kThreads) {
      const int row = base + threadIdx.x;
      const Span span = own_span(row);
      const TiledRow own = tiled(row, span);
      const int at = scan<kThreads>(int(own.tiles > 0), count);
      if (own.tiles && at < kThreads) sample[at] = own;
      if (is_streamed(row, span) && span.length > 0)
        own_keys += span.length - span.begin + row_keys();
      if (row < plan.max_batch)
        args.stream.token_ends[row] = is_streamed(row, span) ? span.start + 1 : 0;
    }
    scan<kThreads>(own_keys, keys);
    if (!count) return {args.scheduler.workers, 0, 0x1p40f};
    const int sampled = min(count, kThreads);
    const float scale = count > sampled ? float(count) / sampled : 1;
    const Work work = {sample, sampled, scale, float(keys), args.costs.slots - shared.slots};
    return choose<kThreads>(args.costs, work, args.scheduler.workers);
  }

  // What starting a row costs a stream-K worker, in keys.
  int row_keys() const { return args.scheduler.row_cost * decode::kTileTokens / 2; }

  // Of a prefix and all those that it continues.
  int parts_through(int prefix) const {
    int parts = 0;
    for (; prefix >= 0; prefix = plan.splits[prefix].outer) parts += plan.splits[prefix].parts;
    return parts;
  }

  void number_prefixes(const Choice& choice) {
    splits = shared.prefixes;
    if (!splits) return;
    for (int index = threadIdx.x; index - threadIdx.x < splits; index += kThreads) {
      const TiledRow own = index < splits ? tiled(plan.splits[index]) : TiledRow{};
      const int parts = parts_of(args.costs, own, choice.part_keys);
      const int first_item = scan<kThreads>(parts * own.tiles, items);
      if (index < splits)
        plan.splits[index].first_item = first_item, plan.splits[index].parts = parts;
    }
    __syncthreads();
    for (int row = threadIdx.x; row < sharing_rows(); row += kThreads) {
      args.sharing.slots[row].earlier = parts_through(prefix_of(row).last);
    }
  }

  // Numbers the prefill kernel's rows, and adds a merge task for each token with partial results.
  void number_rows(const Choice& choice) {
    __shared__ int first_tasks[kThreads];
    for (int base = 0; choice.blocks && base < plan.max_batch; base += kThreads) {
      const int row = base + threadIdx.x, first_split = splits;
      const Span span = own_span(row);
      const TiledRow own = tiled(row, span);
      const int parts = parts_of(args.costs, own, choice.part_keys);
      const int earlier = own.partial ? args.sharing.slots[row].earlier : 0, all = earlier + parts;
      const int split = all > 1;
      const int first_tile = scan<kThreads>(split ? 0 : own.tiles, tiles);
      if (row < plan.max_batch) plan.spans[row].first_tile = first_tile;
      const int index = scan<kThreads>(split, splits);
      if (splits == first_split) continue;
      const int first_item = scan<kThreads>(split * parts * own.tiles, items);
      const int slot = scan<kThreads>(split * all * own.tokens, slots);
      const int task = scan<kThreads>(split * own.tokens * lanes_for(all), tasks);
      if (split) {
        plan.splits[index] = {first_item, row, span.begin,     span.length, parts,
                              span.count, -1,  slot + earlier, all,         -1};
        first_tasks[index - first_split] = task;
      }
      if (earlier) args.sharing.slots[row] = {earlier, slot, all};
      __syncthreads();
      for (int i = first_split + threadIdx.x / 32; i < splits; i += kThreads / 32) {
        add_tasks(plan.splits[i], first_tasks[i - first_split]);
      }
    }
  }

  int lanes_for(int parts) const { return decode::merge_lanes(parts, args.costs.chunks); }

  // For a whole warp.
  void add_tasks(const Split split, int first_task) const {
    const int lanes = lanes_for(split.stride), first_token = plan.spans[split.row].start;
    const int first_slot = split.slot + split.parts - split.stride;
    for (int i = threadIdx.x % 32; i < split.tokens * lanes; i += 32) {
      const int token = i / lanes, slot = first_slot + token * split.stride;
      args.stream.tasks[first_task + i] =
          decode::MergeTask{split.row, slot, split.stride, i % lanes, first_token + token};
    }
  }

  void place_members() const {
    if (shared.members) __syncthreads();
    for (int index = threadIdx.x; index < shared.members; index += kThreads) {
      const Member member = plan.members[index];
      const RowSlots row = args.sharing.slots[member.row];
      const int first = row.first + (member.token - plan.spans[member.row].start) * row.count;
      plan.members[index].slot = first + parts_through(plan.splits[member.slot].outer);
    }
  }

  const MixedPlanArguments& args;
  const prefill::PrefillPlan& plan;
  const int rows;
  const bool ranged = is_ranged(args);
  PrefixTotals shared = {};
  int tiles = 0, splits = 0, items = 0, slots = 0, tasks = 0;  // numbered so far
};

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, 2)
    plan_mixed(const __grid_constant__ MixedPlanArguments args) {
  // The planner starts first, unless it must wait for the rows' links.
  const int block = int(args.sharing.posts ? (blockIdx.x + 1) % gridDim.x : blockIdx.x) - 1;
  if (block >= 0) {
    prefill::prepare_prefill_rows<Config::kThreads>(args, block);
    if (args.sharing.posts && block < min(args.rows, kSharingRows)) {
      link_row<Config::kThreads>(args, args.sharing.posts, block);
    }
    return;
  }
  prefill::number_tiles<Config::kThreads>(args);
  __syncthreads();
  Planner<Config>(args).run();
}

}  // namespace stepgraph::mixed
