// Plans sparse attention. Grid: a block for each query token.
//
// Each list of slots becomes a row of one query, whose table holds the slots that are not negative.
// All rows are split alike, so no block needs another's result.
#include "../attention/step.cuh"
#include "../common/pdl.cuh"
#include "../decode/plan.cuh"
#include "../prefill/plan.cuh"

namespace stepgraph::sparse {

using decode::MergeTask;
using prefill::PrefillPlan;

struct SparsePlanArguments {
  PrefillPlan plan;
  MergeTask* tasks;
  int* task_count;
  VectorView slots;  // the first list
  long long token_stride;
  long long list_stride;
  long long slot_count;  // of the cache
  int top;               // entries in a list
  int lists;             // of a token: one, or one for each KV head
  int tiles;             // of a KV head's queries
  int parts;
};

// For the whole block. Returns how many slots it kept, and raises `highest` to the largest.
template <int kThreads>
int compact(const SparsePlanArguments& args, const VectorView& list, unsigned* kept,
            long long& highest) {
  constexpr int kEach = 8;
  int length = 0;
  for (int base = 0; base < args.top; base += kEach * kThreads) {
    long long held[kEach];
    int count = 0;
#pragma unroll
    for (int i = 0, at = base + kEach * threadIdx.x; i < kEach; ++i, ++at) {
      held[i] = at < args.top ? load_index(list, at) : -1;
    }
#pragma unroll
    for (const long long slot : held) count += slot >= 0, highest = max(highest, slot);
    int at = scan<kThreads>(count, length);
#pragma unroll
    for (const long long slot : held) {
      if (slot >= 0) kept[at++] = slot;
    }
  }
  return length;
}

template <class Config>
__global__ void __launch_bounds__(Config::kThreads)
    plan_sparse(const __grid_constant__ SparsePlanArguments args) {
  release_next();
  const PrefillPlan& plan = args.plan;
  const int token = blockIdx.x, tokens = gridDim.x, items = args.tiles * args.parts;
  long long highest = -1;
  for (int list = 0, row = token; list < args.lists; ++list, row += tokens) {
    VectorView given = args.slots;
    given.data += token * args.token_stride + list * args.list_stride;
    const int length =
        compact<Config::kThreads>(args, given, plan.table + 1ll * row * plan.columns, highest);
    if (threadIdx.x == 0) plan.spans[row] = {token, 1, length};
  }
  const bool bad = __syncthreads_or(highest >= args.slot_count);
  for (int list = threadIdx.x; list < args.lists; list += Config::kThreads) {
    plan.pages_needed[token + list * tokens] = bad ? kBadRow : 0;
  }

  const int slot = args.parts > 1 ? token * args.parts : -1;
  const int slices = args.parts > 1 ? decode::merge_lanes(args.parts) : 0;
  if (threadIdx.x < slices) {
    args.tasks[token * slices + threadIdx.x] = {token, slot, args.parts, int(threadIdx.x), token};
  }
  if (threadIdx.x > 0) return;
  plan.splits[token] = {token * items, token, 0, args.top, args.parts, 1, -1, slot, args.parts, -1};
  if (token > 0) return;
  *plan.totals = {tokens, tokens, 0, 0, 0, 0, tokens, 0, tokens, tokens * items, 0};
  *args.task_count = tokens * slices;
}

}  // namespace stepgraph::sparse
