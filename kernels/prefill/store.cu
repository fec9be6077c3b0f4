// Stores the new tokens in the cache, before any is read. Grid: (tokens, keys and any values).
#include "../common/pdl.cuh"
#include "problem.cuh"

namespace stepgraph::prefill {

template <class Config>
__global__ void store_tokens(const __grid_constant__ Problem problem) {
  using Given = typename Config::Query;
  using Stored = typename Config::Stored;
  constexpr bool kInChunks = Config::kAligned && kSame<Given, Stored>;
  constexpr int kUnit = kInChunks ? 16 / sizeof(Stored) : 1;
  release_next();
  const int token = blockIdx.x;
  const PrefillPlan& plan = problem.plan;
  // Among decodes alone, a token's number is its row's. Trying that first saves dependent loads.
  int row = min(token, plan.max_batch - 1);
  Span span = plan.spans[row];
  unsigned pages_needed = plan.pages_needed[row];
  if (token >= plan.totals->tokens) return;
  if (token < span.start || token >= span.start + span.count) {
    row = find_entry<&Span::start>(plan.spans, plan.max_batch, token);
    span = plan.spans[row], pages_needed = plan.pages_needed[row];
  }
  const int position = span.length - span.count + token - span.start;
  if (position < 0 || position >= span.length || is_bad(problem, pages_needed, span)) return;

  const bool values = blockIdx.y;
  TensorView given = values ? problem.new_v : problem.new_k;
  given.data = locate<char>(given, row, token, 0);
  given.element *= kUnit;
  move_token<Either<kInChunks, uint4, Given>, Either<kInChunks, uint4, Stored>>(
      given, values ? problem.v_pages : problem.k_pages, problem.slot_of(row, position),
      values ? problem.v_scale : problem.k_scale,
      values ? problem.v_slot_scales : problem.k_slot_scales, problem.kv_heads,
      (values ? Config::kValueDim : Config::kHeadDim) / kUnit);
}

}  // namespace stepgraph::prefill
