// Plans a step from its lengths. Grid: 1 + up to max_batch blocks.
//
// Block 0 runs the stream-K scheduler, and the other blocks prepare a row each.
#include "scheduler.cuh"

namespace stepgraph::decode {

struct PlanArguments : StepParams {
  Plan plan;
  const int* skip;  // if given and not 0, the kernel does nothing
  int query_tokens;
  SchedulerParams scheduler;
};

inline KeySpan read_row(const PlanArguments& args, int row) {
  if (row >= args.rows) return {};
  const long long count = load_index(args.queries, row);
  const int length = read_length(args, row);
  return key_span(count < 0 || count > args.query_tokens ? -1 : length, count, args.window);
}

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, 2)
    plan(const __grid_constant__ PlanArguments args) {
  if (args.skip && *args.skip) return;
  if (blockIdx.x) return prepare_rows<Config::kThreads>(args, blockIdx.x - 1);
  __shared__ SchedulerStorage<Config> storage;
  schedule_stream_k(storage, args.plan, args.scheduler, args.rows,
                    [&](int row) { return read_row(args, row); });
}

}  // namespace stepgraph::decode
