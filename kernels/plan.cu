// Plans a step from its lengths. Grid: 1 + up to max_batch blocks.
//
// Block 0 deals the rows to the split blocks, and the other blocks prepare a row each.
#include "deal.cuh"

namespace stepgraph {

struct PlanArguments {
  Plan plan;
  Values lengths;       // null: they are in `few_lengths`
  Values queries;       // how many each row has
  long long* progress;  // host memory that learns of this kernel's start, or null
  long long position;   // what it learns
  const int* skip;      // if given and not 0, the kernel does nothing
  int rows;
  int max_length;
  int page_size;
  int window;
  int query_tokens;
  Dealing dealing;
  int few_lengths[256];
  TableChange table;
};

inline Row read_row(const PlanArguments& args, int row) {
  if (row >= args.rows) return {};
  const long long count = load_index(args.queries, row);
  const int length = read_length(args, row);
  return visible_row(count < 0 || count > args.query_tokens ? -1 : length, count, args.window);
}

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, 2)
    plan(const __grid_constant__ PlanArguments args) {
  if (args.skip && *args.skip) return;
  if (blockIdx.x) return prepare_rows<Config::kThreads>(args);
  __shared__ Desk<Config> desk;
  deal(desk, args.plan, args.dealing, args.rows, [&](int row) { return read_row(args, row); });
}

}  // namespace stepgraph
