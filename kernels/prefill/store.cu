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
  if (token >= problem.plan.totals->tokens) return;
  const int row = find_entry<&Span::start>(problem.plan.spans, problem.plan.max_batch, token);
  const Span span = problem.plan.spans[row];
  const int position = span.length - span.count + token - span.start;
  if (position < 0 || position >= span.length || is_bad(problem, row, span)) return;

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
