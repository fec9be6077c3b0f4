// The online softmax of a consumer's thread, which holds some scores and sums of two queries.
#pragma once

#include "../attention/tree.cuh"
#include "forward.cuh"

namespace stepgraph::prefill {

// It has no tokens if the row has too many for the mask, or lies past q.
inline TreeLines tree_of(const Problem& problem, int row) {
  const Span span = problem.plan.spans[row];
  const bool fits = span.count <= problem.tree_tokens && span.start + span.count <= problem.tokens;
  return TreeLines(problem.tree_mask, row, span.start, fits ? span.count : 0, span.length);
}

// That of one of the two.
template <class S, int kHalf>
struct OnlineSoftmax {
  using Scores = float[S::kScores];
  using Sums = float[S::kSums];
  // Conditional rescaling: bfloat16 has the range for weights of up to 2^4, so the maximum may lag.
  static constexpr float kSlack = kSame<typename S::Operand, Bfloat16> && !S::kInvariant ? 4 : 0;

  const Problem& problem;
  const WorkTile& work;
  const ScoreRule<S> rule;
  int position;
  Range keys;  // in a draft tree, those that are not new
  const TreePositions tree;
  unsigned long long new_seen = 0;  // a bit for each of its tokens
  int row, head;
  float slope;
  float max = kLowest;
  float total;    // of this thread's keys alone
  float rescale;  // what the last tile's larger maximum scales the earlier sums by
  float factor;   // positive; what a tile's scores have yet to be multiplied by

  // A product of the query and a key must be multiplied by `scale`, besides the call's own.
  OnlineSoftmax(const Problem& problem, const WorkTile& work, const TreePositions& tree,
                float scale)
      : problem(problem),
        work(work),
        rule(problem.score, scale),
        tree(tree),
        total(work.bad ? not_a_number() : 0) {
    const auto own = query();
    position = own.position;
    keys = problem.mask.keys(position, work.span.length);
    row = own.row, head = own.head;
    slope = rule.slope_of(problem.score, row, head);
    if constexpr (S::kTree) enter_tree(tree_of(problem, own.row));
    if (S::kRanges && work.ranged) enter_range(own);
    if (S::kReadsData && !own.exists) keys = {}, new_seen = 0;
  }

  // A query that does not exist takes the last one's range, so that it makes no tile need a mask.
  // In a draft tree a query sees what both its range and its line allow.
  void enter_range(const Query<S::kGroup>& own) {
    keys = range_at(problem.plan.ranges, min(own.token, work.span.start + work.span.count - 1));
    if constexpr (S::kTree) {
      const auto below = [&](int key) {
        const int tokens = ::max(key - tree.origin, 0);
        return tokens < kMaxTreeTokens ? (1ull << tokens) - 1 : ~0ull;
      };
      new_seen &= below(keys.end) & ~below(keys.begin);
      keys.end = min(keys.end, tree.origin);
    }
  }

  // A shared prefix has no new tokens, but its queries' depths still count.
  void enter_tree(const TreeLines& lines) {
    const int token = position - lines.origin, first_new = ::max(lines.origin, 0);
    const unsigned long long line = lines.line(token);
    if (lines.count && position >= 0) {
      position = first_new + lines.depth(line, token);
      keys = {problem.mask.keys(position, 0).begin, min(first_new, work.span.length)};
    }
    const int window = S::kRanges && work.ranged ? kMaxInt : problem.mask.window;
    if (!work.shared) new_seen = tree.in_window(line, lines.count, position, window);
  }

  Query<S::kGroup> query() const {
    return {problem, work, unsigned(work.first + held_row<S::kHeld>(kHalf))};
  }

  bool sees_all(int first) const { return keys.has(first) && keys.has(first + S::kStreamed - 1); }

  // Calls `visit(value, its column in the tile)` for this query's half of a fragment.
  template <int kFrom = 0, int kTo = kMaxInt, int kCount, class Visit>
  static void each(float (&fragment)[kCount], Visit visit) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i / 2 % 2 == kHalf && i >= kFrom && i < kTo) visit(fragment[i], streamed_row(i));
    }
  }

  int distance_to(int key) const {
    if constexpr (!S::kTree || !S::kAlibi) return abs(position - key);
    const int in_tree = tree.of(key - tree.origin);
    return key < tree.origin ? abs(position - key) : position - in_tree;
  }

  int position_of(int key) const {
    if constexpr (!S::kTree) return key;
    const int in_tree = tree.of(key - tree.origin);
    return key < tree.origin ? key : in_tree;
  }

  bool sees(int key) const {
    const unsigned token = key - tree.origin;
    return keys.has(key) | (S::kTree && token < kMaxTreeTokens && new_seen >> token & 1);
  }

  void score(int first, Scores& scores) {
    each(scores, [&](float& score, int key) {
      score = rule.apply(score, slope, distance_to(first + key));
    });
    factor = 1;
  }

  // Through the user's expression, which must not read its data for a key that is hidden.
  template <bool kGuarded>
  void rewrite(int first, Scores& scores) {
    each(scores, [&](float& score, int key) {
      const ScoreSite site = {row, head, position, position_of(first + key)};
      if (!kGuarded || sees(first + key)) score = rule.rewrite(problem.score, score, site);
    });
    factor = kLog2E;
    if constexpr (S::kInvariant) apply_factor(scores);
  }

  void apply_mask(int first, Scores& scores) const {
    each(scores, [&](float& score, int key) {
      if (!sees(first + key)) score = minus_infinity();
    });
  }

  void update_max(Scores& scores) {
    float highest = minus_infinity();
    each(scores, [&](float score, int) { highest = fmaxf(highest, score); });
    highest = shifted_max<typename S::Operand>(__fmul_rn(max_lanes<4>(highest), factor));
    raise_max(highest > max + kSlack ? highest : max);
  }

  void raise_max(float higher) {
    rescale = power_of_two(max - higher);
    max = higher;
  }

  void apply_factor(Scores& scores) {
    each(scores, [&](float& score, int) { score = __fmul_rn(score, factor); });
    factor = 1;
  }

  template <int kFrom, int kTo>
  void exponentiate(Scores& scores) {
    if (kFrom == 0) total = S::kInvariant ? __fmul_rn(total, rescale) : total * rescale;
    each<kFrom, kTo>(scores, [&](float& score, int) {
      total += score =
          power_of_two(S::kInvariant ? __fadd_rn(score, -max) : fmaf(score, factor, -max));
    });
  }

  static void scale(Sums& sums, float by) {
    each(sums, [&](float& sum, int) { sum = __fmul_rn(sum, by); });
  }

  void finish(Sums& sums, float v_scale) const {
    const Results& results = problem.results;
    const auto own = query();
    const int first_column = S::first_column();
    const int columns = S::kWide ? S::kValueDim - first_column : S::kColumns;
    const bool has_stats = first_column == 0 && threadIdx.x % 4 == 0;
    SoftmaxState state = {max, sum_lanes<4>(total), {v_scale}};
    if (work.slot >= 0) {
      const long long at = 1ll * own.slot * problem.query_heads + own.head;
      float4* const values = problem.partials.values + (at * S::kValueDim + first_column) / 4;
      each_four<S::kColumns>(sums, kHalf, v_scale, [&](int column, float4 four) {
        if (own.exists && (!S::kWide || 4 * column < columns)) values[column] = four;
      });
      if (own.exists && has_stats) problem.partials.stats[at] = {state.max, state.sum};
      if (!work.bad) return;  // the merge leaves out a row with a bad page
    }
    const float sink = load_sink(results, own.head);
    if constexpr (S::kInvariant) {  // the merge rounds after each of its two factors
      state.update_max(fmaxf(state.max, sink));
      scale(sums, state.value.x);
      state.value.x = 1;
    }
    state.finalize(sink);
    char* const out = own.in(results.out, own.token < problem.tokens);
    if (out && results.lse.data && has_stats)
      *reinterpret_cast<float*>(own.in(results.lse)) = state.lse();
    char* const first = out ? out + first_column * results.out.element : nullptr;
    write_row<typename S::Query, S::kColumns>(results, first, sums, kHalf, state.value.x, columns);
  }
};

// What a thread's two queries have set aside: their flushed sums (see flush_keys in softmax.py), or
// with batch invariance their earlier chunks. Only long rows use it.
template <class S>
struct alignas(16) Saved {
  float sums[S::kSums];
  float maxima[2], totals[2];

  // Neither registers nor shared memory have room. An offset that the compiler does not know to be
  // 0 keeps it in local memory.
  Saved& local() {
    return *static_cast<Saved*>(
        __cvta_local_to_generic(__cvta_generic_to_local(this) + 16 * threadIdx.y));
  }

  // Calls `visit(saved, recent)` for a query's total and each of its sums.
  template <int kHalf, class Visit>
  void each(OnlineSoftmax<S, kHalf>& softmax, float (&recent)[S::kSums], Visit visit) {
    visit(totals[kHalf], softmax.total);
#pragma unroll
    for (int i = 0; i < S::kSums; ++i) {
      if (i / 2 % 2 == kHalf) visit(sums[i], recent[i]);
    }
  }

  template <int kHalf>
  void flush(OnlineSoftmax<S, kHalf>& softmax, float (&recent)[S::kSums]) {
    const float weight = power_of_two(maxima[kHalf] - softmax.max);
    maxima[kHalf] = softmax.max;
    each(softmax, recent, [&](float& saved, float& own) { saved = flushed(saved, weight, own); });
  }

  // Into the registers, with the arithmetic of SoftmaxState::merge.
  template <int kHalf>
  void merge_into(OnlineSoftmax<S, kHalf>& softmax, float (&recent)[S::kSums]) {
    softmax.raise_max(fmaxf(maxima[kHalf], softmax.max));
    const float weight = power_of_two(maxima[kHalf] - softmax.max);
    each(softmax, recent, [&](float saved, float& own) {
      own = fmaf(softmax.rescale, own, __fmul_rn(saved, weight));
    });
  }

  template <int kHalf>
  void take(OnlineSoftmax<S, kHalf>& softmax, float (&recent)[S::kSums]) {
    maxima[kHalf] = softmax.max;
    each(softmax, recent, [](float& saved, float own) { saved = own; });
  }
};

// The two queries together, with their sums.
template <class S>
struct Accumulator {
  const TreePositions tree;
  OnlineSoftmax<S, 0> upper;
  OnlineSoftmax<S, 1> lower;
  Saved<S>& saved;
  float sums[S::kSums] = {};

  Accumulator(const Problem& problem, const WorkTile& work, float2 scales, Saved<S>& saved)
      : tree(positions_in(problem, work)),
        upper(problem, work, tree, scales.x),
        lower(problem, work, tree, scales.y),
        saved(saved) {}

  static TreePositions positions_in(const Problem& problem, const WorkTile& work) {
    if (!S::kTree || work.shared) return TreePositions();
    const TreeLines lines = tree_of(problem, work.row);
    return lines.count ? TreePositions(lines) : TreePositions();
  }

  template <class Visit>
  __forceinline__ void both(Visit visit) {
    visit(upper), visit(lower);
  }

  // Readies a tile's products for `exponentiate`. In the usual tile the scale costs nothing, since
  // it joins the subtraction of the maximum. That rounds differently, so batch invariance does
  // without it.
  __forceinline__ void find_maxima(int first, float (&scores)[S::kScores]) {
    constexpr bool kLinear = !S::kSoftCap && !S::kAlibi && !S::kScore && !S::kInvariant;
    constexpr bool kFused = kLinear || (S::kScore && !S::kInvariant);
    both([](auto& half) { half.factor = kLinear ? half.rule.apply(1, 0, 0) : 1; });
    const bool usual = __all_sync(kAllLanes, fminf(upper.factor, lower.factor) > 0 &&
                                                 upper.sees_all(first) && lower.sees_all(first));
    if (!kLinear || !usual) both([&](auto& half) { half.score(first, scores); });
    if constexpr (S::kScore) {
      if (S::kReadsData && !usual) {
        both([&](auto& half) { half.template rewrite<true>(first, scores); });
      } else {
        both([&](auto& half) { half.template rewrite<false>(first, scores); });
      }
    }
    if (!usual) both([&](auto& half) { half.apply_mask(first, scores); });
    both([&](auto& half) { half.update_max(scores); });
    // The maximum was rounded and a fused product is not. For huge scores the difference overflows.
    if (kFused && __any_sync(kAllLanes, fmaxf(fabsf(upper.max), fabsf(lower.max)) > 0x1p16f)) {
      both([&](auto& half) { half.apply_factor(scores); });
    }
  }

  template <int kFrom = 0, int kTo = S::kScores>
  __forceinline__ void exponentiate(float (&scores)[S::kScores]) {
    both([&](auto& half) { half.template exponentiate<kFrom, kTo>(scores); });
  }

  __forceinline__ void rescale() {
    if (upper.kSlack && __all_sync(kAllLanes, upper.rescale == 1 && lower.rescale == 1)) return;
    both([&](auto& half) { half.scale(sums, half.rescale); });
  }

  // With no `rescale` to come, once `done` keys are in the sums.
  __forceinline__ void flush_if_due(unsigned done) {
    if constexpr (S::kFlushKeys) {
      if (done % S::kFlushKeys || !done) return;
      if (done == S::kFlushKeys) saved.local() = {{}, {kLowest, kLowest}};
      both([&](auto& half) { saved.local().flush(half, sums); });
    }
  }

  __forceinline__ void restore() {
    both([&](auto& half) { saved.local().merge_into(half, sums); });
  }

  // With batch invariance: makes of a chunk what a partial result would hold, and merges it behind
  // the earlier ones as combine.cu would. Adding 0 there turns -0 into 0.
  __forceinline__ void close_chunk(bool is_first, bool is_last, float v_scale) {
    both([](auto& half) { half.total = sum_lanes<4>(half.total); });
#pragma unroll
    for (float& sum : sums) sum = fmaf(sum, v_scale, 0);
    if (!is_first) restore();
    if (!is_last) both([&](auto& half) { saved.local().take(half, sums); });
    if (threadIdx.x % 4) upper.total = lower.total = 0;
  }
};

}  // namespace stepgraph::prefill
