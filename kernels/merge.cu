// Finishes what split.cu does not: rows that were cut, empty rows and bad rows. Any grid.
//
// A warp takes one merge task for one query. Its lanes divide into merge_lanes(parts) along the
// parts and the rest along the columns, so a row cut many ways is spread over many warps.
#include "edges.cuh"
#include "plan.cuh"
#include "softmax.cuh"

namespace stepgraph {

struct MergeArguments {
  Plan plan;
  Results results;
  Partials partials;
  int batch;  // rows of q
  int page_count;
  int query_tokens;
  int query_heads;
  int columns;  // value_dim / 4
};

// Split writes none of these rows, and all that came before split has ended (see edges.cuh), so
// this is done while split runs.
template <class Out>
void fill_idle_rows(const MergeArguments& args) {
  for (int row = blockIdx.x; row < args.plan.max_batch; row += gridDim.x) {
    const unsigned pages_needed = args.plan.pages_needed[row];
    const bool bad = is_bad(pages_needed, row, args.page_count, args.batch);
    if (bad && threadIdx.x == 0) args.plan.errors[row] = 1;
    if (row >= args.batch || (pages_needed && !bad)) continue;
    State state;
    if (bad) state.sum = not_a_number();
    const int count = args.query_tokens * args.query_heads * args.columns;
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
      const int query = i / args.columns;
      finish<Out>(state, args.results, row, query / args.query_heads, query % args.query_heads,
                  i % args.columns);
    }
  }
}

// Combines the states of lanes that are a multiple of `width` apart.
inline void merge_lanes_apart(State& state, int width) {
  float highest = state.max;
  for (int distance = width; distance < 32; distance *= 2) {
    highest = fmaxf(highest, __shfl_xor_sync(kAllLanes, highest, distance));
  }
  state.raise_max(highest);
  for (int distance = width; distance < 32; distance *= 2) {
    state.sum += __shfl_xor_sync(kAllLanes, state.sum, distance);
    state.value.x += __shfl_xor_sync(kAllLanes, state.value.x, distance);
    state.value.y += __shfl_xor_sync(kAllLanes, state.value.y, distance);
    state.value.z += __shfl_xor_sync(kAllLanes, state.value.z, distance);
    state.value.w += __shfl_xor_sync(kAllLanes, state.value.w, distance);
  }
}

// All that a lane needs for a task, so that the first can be worked out before the wait.
struct Job {
  int row, token, head;
  int parts;  // 0: nothing to do
  int lanes, first_part, first_column;
  long long first_state;

  Job(const MergeArguments& args, const MergeTask& task, int query, bool live) {
    const int lane = threadIdx.x % 32;
    row = task.row;
    token = query / args.query_heads;
    head = query % args.query_heads;
    live = live && !is_bad(args.plan.pages_needed[row], row, args.page_count, args.batch);
    parts = live ? task.parts : 0;
    lanes = merge_lanes(max(parts, 1));
    first_part = lane * lanes / 32;
    first_column = task.slice * (32 / lanes) + lane % (32 / lanes);
    first_state = 1ll * task.slot * args.query_tokens * args.query_heads + query;
  }
};

template <class Out>
void run(const MergeArguments& args, const Job& job) {
  const int queries = args.query_tokens * args.query_heads;
  for (int base = 0; job.parts && base < args.columns; base += 32) {
    const int column = base + job.first_column;
    State state;
    for (int first = job.first_part; first < job.parts; first += kPartsPerLane * job.lanes) {
      State parts[kPartsPerLane];
#pragma unroll
      for (int i = 0; i < kPartsPerLane; ++i) {
        const int part = first + i * job.lanes;
        if (part >= job.parts || column >= args.columns) continue;
        const long long at = job.first_state + 1ll * part * queries;
        const float2 stats = __ldcg(args.partials.stats + at);
        parts[i] = {stats.x, stats.y, __ldcg(args.partials.values + at * args.columns + column)};
      }
      state.merge(parts);
    }
    merge_lanes_apart(state, 32 >> (__ffs(job.lanes) - 1));
    if (job.first_part == 0 && column < args.columns) {
      finish<Out>(state, args.results, job.row, job.token, job.head, column);
    }
  }
}

template <class Config>
__global__ void __launch_bounds__(Config::kThreads)
    merge(const __grid_constant__ MergeArguments args) {
  using Out = typename Config::Out;
  const int queries = args.query_tokens * args.query_heads;
  const int warps = gridDim.x * (Config::kThreads / 32);
  const int count = *args.plan.task_count * queries;
  const auto job_at = [&](int index) {
    const bool live = index < count;
    return Job(args, live ? args.plan.tasks[index / queries] : MergeTask{}, index % queries, live);
  };
  // Adjacent jobs go to different blocks, so that a few of them use many multiprocessors.
  int index = threadIdx.x / 32 * gridDim.x + blockIdx.x;
  Job job = job_at(index);
  fill_idle_rows<Out>(args);
  wait_then_release();
  while (index < count) {
    index += warps;
    const Job following = job_at(index);
    run<Out>(args, job);
    job = following;
  }
}

}  // namespace stepgraph
