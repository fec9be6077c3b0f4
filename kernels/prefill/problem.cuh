// What every prefill kernel is given, and how it finds a query or a key.
#pragma once

#include "../attention/call.cuh"
#include "plan.cuh"

namespace stepgraph::prefill {

// Rows are indexed by the row and by the token's number among all tokens. For a ragged array the
// row's stride is 0, and for an even one it is what the tokens' stride leaves out.
struct Problem : CallParams {
  PrefillPlan plan;
  Partials partials;
  int tokens;       // in q
  int row_tokens;   // in each row of an even q, else kMaxInt
  int tree_tokens;  // the columns of `tree_mask`

  Slot slot_of(int row, int position, bool valid = true) const {
    return valid ? plan.slot_of(row, position, page_size) : Slot{0, -1};
  }
};

// Only a call knows how many pages its cache has, and how many tokens its q.
inline bool is_bad(const Problem& problem, unsigned pages_needed, const Span& span) {
  return pages_needed > problem.page_count || span.start + span.count > problem.tokens;
}

// Tokens that are no row's query get 0, or NaN if the step is broken or they pad a bad row.
// `thread` counts through the grid.
template <class Out>
void fill_spare_tokens(const Problem& problem, const Results& results, int heads, int dim,
                       long long thread, long long threads) {
  const PrefillPlan& plan = problem.plan;
  const Totals& totals = *plan.totals;
  for (long long row = thread; totals.broken && row < totals.rows; row += threads) {
    plan.errors[row] = 1;
  }
  const int columns = dim / 4;
  const long long count = 1ll * (problem.tokens - totals.first_spare) * heads * columns;
#pragma unroll 1
  for (long long i = thread; i < count; i += threads) {
    const int query = i / columns, head = query % heads, token = totals.first_spare + query / heads;
    const int row = totals.room ? token / totals.room : 0;
    if (totals.room && token % totals.room < plan.spans[row].count) continue;
    SoftmaxState state;
    if (totals.broken || (totals.room && plan.pages_needed[row] > problem.page_count)) {
      state.sum = not_a_number();
    }
    Destination<Out>(results, row, token, head, i % columns)
        .finish(state, load_sink(results, head), results);
  }
}

}  // namespace stepgraph::prefill
