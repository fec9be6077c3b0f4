// One row of logits, as a block of 32 warps searches it.
//
// Nothing is sorted. Top-k and top-p each come down to a least logit, found by bisection. A thread
// owns buckets of 32 logits and keeps each bucket's maximum, so a probe near the top reads almost
// nothing. The draw is two Gumbel races: among the buckets by their mass, then within the winner.
#pragma once

#include "../common/numeric.cuh"

namespace stepgraph {

constexpr int kSampleThreads = 1024;

// Every thread gets `join` over the block's values, in a fixed order.
template <class Join>
float2 join_block(float2 value, Join join) {
  __shared__ float2 warps[32];
  const auto join_warp = [&] {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      value = join(value, float2{__shfl_xor_sync(kAllLanes, value.x, distance),
                                 __shfl_xor_sync(kAllLanes, value.y, distance)});
    }
  };
  join_warp();
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
  __syncthreads();
  value = warps[threadIdx.x % 32];
  __syncthreads();
  join_warp();
  return value;
}

// Of (score, index) pairs, the one with the highest score, then the lowest index.
inline float2 better(float2 a, float2 b) { return a.x > b.x || (a.x == b.x && a.y < b.y) ? a : b; }
inline float2 best_of_block(float2 entry) {
  return join_block(entry, [](float2 a, float2 b) { return better(a, b); });
}

inline unsigned long long mix(unsigned long long bits) {  // SplitMix64
  bits *= 0x9e3779b97f4a7c15ull;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9ull;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111ebull;
  return bits ^ (bits >> 31);
}

// The winners have the smallest uniform numbers, which a float holds most finely.
inline float gumbel(unsigned long long key, int index) {
  const float uniform = fminf((float(mix(key + index) >> 24) + 0.5f) * 0x1p-40f, 1 - 0x1p-24f);
  return -logf(-log1pf(-uniform));
}

struct Logits {
  const float* row;
  int pitch;
  float temperature;
  float* maxima;  // of the buckets
  float best;

  // A bucket is every 1024th run of four tokens, eight times, so that a warp's loads are adjacent.
  static int token(int bucket, int member) {
    const int round = bucket / kSampleThreads * 8 + member / 4;
    return 4 * (round * kSampleThreads + bucket % kSampleThreads) + member % 4;
  }

  template <class Visit>
  void each_bucket(Visit visit) const {
#pragma unroll 1
    for (int bucket = threadIdx.x; token(bucket, 0) < pitch; bucket += kSampleThreads)
      visit(bucket);
  }

  template <class Visit>
  void each_logit(int bucket, Visit visit) const {
    const float none = minus_infinity();
    const int start = token(bucket, 0);
    float4 runs[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int first = start + token(0, 4 * i);
      runs[i] = {none, none, none, none};
      if (first < pitch) runs[i] = *reinterpret_cast<const float4*>(row + first);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int first = start + token(0, 4 * i);
      visit(runs[i].x, first), visit(runs[i].y, first + 1);
      visit(runs[i].z, first + 2), visit(runs[i].w, first + 3);
    }
  }

  // Returns the greedy token, or -1.
  int scan() {
    float top = minus_infinity();
    int index = 0;
    each_bucket([&](int bucket) {
      float highest = minus_infinity();
      each_logit(bucket, [&](float logit, int token) {
        highest = fmaxf(highest, logit);
        if (logit > top) top = logit, index = token;
      });
      maxima[bucket] = highest;
    });
    const float2 winner = best_of_block({top, float(index)});
    best = winner.x;
    return isfinite(best) ? int(winner.y) : -1;
  }

  float log_weight(float logit) const { return (logit - best) * (1 / temperature); }

  // The count and the mass of a bucket's logits from `threshold` up.
  float2 measure(int bucket, float threshold) const {
    float2 total = {};
    if (maxima[bucket] < threshold) return total;
    each_logit(bucket, [&](float logit, int) {
      if (logit >= threshold) total = {total.x + 1, total.y + __expf(log_weight(logit))};
    });
    return total;
  }

  float2 measure(float threshold) const {
    const auto add = [](float2 a, float2 b) { return float2{a.x + b.x, a.y + b.y}; };
    float2 total = {};
    each_bucket([&](int bucket) { total = add(total, measure(bucket, threshold)); });
    return join_block(total, add);
  }

  // Raises `threshold` to keep the fewest logits whose count or mass reaches `wanted`, with ties.
  float cutoff(float threshold, bool by_mass, float wanted) const {
    float above = nextafterf(best, -kLowest), kept = kMaxInt, too_few = 0;
    while (kept - too_few > 1) {
      // Probes descend from the top in doubling steps before they halve the interval.
      float probe = fmaxf(threshold / 2 + above / 2, 2 * above - best - 1);
      if (probe >= above) probe = nextafterf(above, minus_infinity());
      if (probe <= threshold) break;
      const float2 found = measure(probe);
      if ((by_mass ? found.y : found.x) >= wanted) {
        threshold = probe, kept = found.x;
      } else {
        above = probe, too_few = found.x;
      }
    }
    return threshold;
  }

  // The best of this thread's (logit, token) pairs that rank after `last`, or a token of -1.
  float2 own_best_after(float2 last) const {
    float2 entry = {minus_infinity(), -1};
    each_bucket([&](int bucket) {
      each_logit(bucket, [&](float logit, int token) {
        const bool after = logit < last.x || (logit == last.x && token > last.y);
        if (after && logit > entry.x) entry = {logit, float(token)};
      });
    });
    return entry;
  }

  int draw(float threshold, unsigned long long key) const {
    float2 entry = {minus_infinity(), 0};
    each_bucket([&](int bucket) {
      const float mass = measure(bucket, threshold).y;
      if (mass > 0) entry = better(entry, {logf(mass) + gumbel(key, 32 + bucket), float(bucket)});
    });
    const int member = threadIdx.x % 32, mine = token(best_of_block(entry).y, member);
    const float logit = mine < pitch ? row[mine] : minus_infinity();
    const float score =
        logit >= threshold ? log_weight(logit) + gumbel(key, member) : minus_infinity();
    return best_of_block({score, float(mine)}).y;
  }
};

}  // namespace stepgraph
