// Split-KV's combine step: finishes split, empty and bad rows. Any grid.
//
// A warp takes one merge task for one query, or for a few if there are many tasks. Its lanes divide
// into merge_lanes(parts) along the parts and the rest along the columns, so a row split many ways
// is spread over many warps.
#include "../attention/softmax.cuh"
#include "../common/pdl.cuh"
#include "plan.cuh"

namespace stepgraph::decode {

struct MergeArguments {
  Plan plan;
  Results results;
  Partials partials;
  int batch;  // rows of q, or its tokens if it is ragged
  int page_count;
  int query_tokens;
  int query_heads;
  int columns;    // value_dim / 4
  int last_task;  // that the plan has room for
};

// Split writes no empty or bad row, and all that came before split has ended (see pdl.cuh), so
// these are written while split runs.
template <class Out>
void fill_if_idle(const MergeArguments& args, int row, unsigned pages_needed) {
  const bool ragged = args.plan.token_ends;
  const int token = ragged ? args.plan.token_ends[row] - 1 : 0, place = ragged ? token : row;
  if (token < 0) return;
  const bool bad =
      is_bad(pages_needed, place, args.page_count, args.batch) || (ragged && token >= args.batch);
  if (bad && threadIdx.x == 0) args.plan.errors[row] = 1;
  if (place >= args.batch || (pages_needed && !bad)) return;
  SoftmaxState state;
  if (bad) state.sum = not_a_number();
  const int count = args.query_tokens * args.query_heads * args.columns;
#pragma unroll 1
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    const int query = i / args.columns, head = query % args.query_heads;
    Destination<Out>(args.results, row, token + query / args.query_heads, head, i % args.columns)
        .finish(state, load_sink(args.results, head), args.results);
  }
}

// Combines the states of lanes that are a multiple of `width` apart.
inline void merge_lanes_apart(SoftmaxState& state, int width) {
  float highest = state.max;
#pragma unroll 1
  for (int distance = width; distance < 32; distance *= 2) {
    highest = fmaxf(highest, __shfl_xor_sync(kAllLanes, highest, distance));
  }
  state.update_max(highest);
#pragma unroll 1
  for (int distance = width; distance < 32; distance *= 2) {
    state.sum += __shfl_xor_sync(kAllLanes, state.sum, distance);
    state.value.x += __shfl_xor_sync(kAllLanes, state.value.x, distance);
    state.value.y += __shfl_xor_sync(kAllLanes, state.value.y, distance);
    state.value.z += __shfl_xor_sync(kAllLanes, state.value.z, distance);
    state.value.w += __shfl_xor_sync(kAllLanes, state.value.w, distance);
  }
}

// Empty unless `live`. With no branch around them, a lane's loads are all in flight together.
inline SoftmaxState load_part(const float2* stats, const float4* values, bool live) {
  SoftmaxState part;
  asm volatile(
      "{ .reg .pred live; setp.ne.b32 live, %8, 0;"
      "@live ld.global.cg.v2.f32 {%0, %1}, [%6];"
      "@live ld.global.cg.v4.f32 {%2, %3, %4, %5}, [%7]; }"
      : "+f"(part.max), "+f"(part.sum), "+f"(part.value.x), "+f"(part.value.y), "+f"(part.value.z),
        "+f"(part.value.w)
      : "l"(stats), "l"(values), "r"(int(live)));
  return part;
}

// One task, for 32 columns of kQueries queries. All that does not need split's results is worked
// out before waiting for them. The first of the row's tasks each do the work of kSlices.
template <class Config, int kQueries, int kSlices = 1>
void run(const MergeArguments& args, const MergeTask& task, int first_query, int first_column) {
  constexpr int kTogether = (Config::kOrdered ? 2 : kSlices) * kPartsPerLane;
  const int lane = threadIdx.x % 32, queries = args.query_tokens * args.query_heads;
  const int lanes = merge_lanes(task.parts, Config::kOrdered) / kSlices;
  if (task.slice >= lanes) return;
  const int width = 32 >> (__ffs(lanes) - 1);
  const int first_part = lane * lanes / 32;
  const int column = first_column + task.slice * width + (lane & (width - 1));
  const int head = first_query % args.query_heads;
  const int place = args.plan.token_ends ? task.token : task.row;
  const bool bad = is_bad(args.plan.pages_needed[task.row], place, args.page_count, args.batch);
  Destination<typename Config::Out> destination(
      args.results, task.row, task.token + first_query / args.query_heads, head, column);
  float sinks[kQueries];
#pragma unroll
  for (int q = 0; q < kQueries; ++q) sinks[q] = load_sink(args.results, head + q);
  const int first_state = (task.slot + first_part) * queries + first_query, step = lanes * queries;
  const float2* stats = args.partials.stats + first_state;
  const float4* values = args.partials.values + 1ll * first_state * args.columns + column;
  const long long value_step = 1ll * step * args.columns;
  const int stop = bad || column >= args.columns ? 0 : task.parts;
  const bool many = Config::kFlushParts && task.parts > Config::kFlushParts;
  wait_for_previous();

  SoftmaxState states[kQueries], saved[kQueries];
#pragma unroll 1
  for (int first = first_part; first < stop; first += kTogether * lanes) {
    SoftmaxState parts[kQueries][kTogether];
#pragma unroll
    for (int i = 0; i < kTogether; ++i, stats += step, values += value_step) {
#pragma unroll
      for (int q = 0; q < kQueries; ++q) {
        parts[q][i] = load_part(stats + q, values + q * args.columns, first + i * lanes < stop);
      }
    }
#pragma unroll
    for (int q = 0; q < kQueries; ++q) {
      if constexpr (Config::kOrdered) {
#pragma unroll
        for (const SoftmaxState& part : parts[q]) states[q].merge({part});
      } else {
        states[q].merge(parts[q]);
      }
      if (many) states[q].flush_to(saved[q]);
    }
  }
#pragma unroll
  for (int q = 0; q < kQueries; ++q, destination.next_head(args.results)) {
    if (many) states[q] = saved[q];
    merge_lanes_apart(states[q], width);
    if (first_part == 0 && stop) destination.finish(states[q], sinks[q], args.results);
  }
}

// `kQueries` divides the heads. Adjacent jobs go to different blocks, so that a few use many SMs.
template <class Config, int kQueries>
struct Jobs {
  const MergeArguments& args;
  const int passes = ceil_div(args.columns, 32);
  const int per_task = args.query_tokens * args.query_heads / kQueries * passes;
  int job = __shfl_sync(kAllLanes, threadIdx.x / 32, 0) * gridDim.x + blockIdx.x;
  // The first task is asked for together with the count that says whether it exists.
  MergeTask task = task_of_job();

  static int warps() { return gridDim.x * (Config::kThreads / 32); }
  MergeTask task_of_job() const { return args.plan.tasks[min(job / per_task, args.last_task)]; }

  void run_all(int tasks) {
#pragma unroll 1
    while (job < tasks * per_task) {
      const int within = job % per_task;
      job += warps();
      const MergeTask following = task_of_job();
      const int query = within / passes * kQueries, column = within % passes * 32;
      // Every slice reads each part's maximum and sum. With wide values, that is most of the loads.
      constexpr int kSlices = Config::kOrdered ? 1 : Config::kQueries / kQueries;
      if (kSlices > 1 && passes > 1 && merge_lanes(task.parts) > kSlices) {
        run<Config, kQueries, kSlices>(args, task, query, column);
      } else {
        run<Config, kQueries>(args, task, query, column);
      }
      task = following;
    }
  }
};

// The register limit lets a block wait on an SM beside the split blocks.
template <class Config>
__global__ void __launch_bounds__(Config::kThreads, 4)
    merge(const __grid_constant__ MergeArguments args) {
  constexpr int kQueries = Config::kQueries;
  const Plan& plan = args.plan;
  release_next();
  const int tasks = *plan.task_count;
  Jobs<Config, 1> single{args};
#pragma unroll 1
  for (int row = blockIdx.x; row < plan.max_batch; row += gridDim.x) {
    fill_if_idle<typename Config::Out>(args, row, plan.pages_needed[row]);
  }
  if (kQueries > 1 && tasks * single.per_task > single.warps() &&
      args.query_heads % kQueries == 0) {
    Jobs<Config, kQueries>{args}.run_all(tasks);
  } else {
    single.run_all(tasks);
  }
  wait_for_previous();
}

}  // namespace stepgraph::decode
