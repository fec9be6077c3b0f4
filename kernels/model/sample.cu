// Chooses each live row's next token, scores it, and retires the row if that is its last. Grid:
// rows, of 32 warps each. A row's results depend on no other row.
#include "../common/pdl.cuh"
#include "logits.cuh"

namespace stepgraph {

constexpr int kMaxAlternatives = 20;
constexpr float kReach = 32;  // a token this far below the best, in log-probability, is never drawn

struct SamplingParams {
  long long seed;
  // With penalties, [2][pitch]. First, twice each token's count in the reply, plus 1 if it is in
  // the prompt. Then room for the penalised logits.
  int* counts;
  float temperature;  // 0 is greedy
  float top_p;
  float min_p;
  float repetition_penalty;
  float presence_penalty;
  float frequency_penalty;
  int top_k;            // 0 is off
  int scored;           // whether to store log-probabilities
  int alternatives;     // how many of the likeliest tokens to store, if `scored`
  int forced;           // the token is not chosen, but given in `tokens`
  int first_length;     // the row's results for this length go to step 0
  int last_length;      // the row ends with the step that has this length
  int stop_tokens[32];  // padded with -1
};

struct Alternative {
  int token;  // -1 if no more have a finite logit
  float logprob;
};

struct SampleArguments {
  const float* logits;  // [row][pitch], with minus infinity past the vocabulary
  const SamplingParams* sampling;
  int* lengths;
  int* tokens;                // -1 if the logits were not finite
  int* made;                  // each row's steps so far
  int* history;               // [step][row], as are the next two
  float* logprobs;            // before penalties, temperature and cuts
  Alternative* alternatives;  // kMaxAlternatives of each, likeliest first
  int* countdown;             // of rows that retire
  int* ended;                 // set when `countdown` reaches 0
  int rows;
  int pitch;  // a multiple of 4
  int history_steps;
  int history_rows;
};

// Returns the penalised logits, which the whole block may then read.
inline const float* penalise(const float* logits, int pitch, const SamplingParams& params) {
  const float repetition = params.repetition_penalty, presence = params.presence_penalty;
  const float frequency = params.frequency_penalty;
  const auto one = [&](float logit, int seen) {
    if (seen) logit = logit > 0 ? __fdividef(logit, repetition) : logit * repetition;
    return seen > 1 ? logit - frequency * (seen / 2) - presence : logit;
  };
  int* const counts = params.counts;
  float* const penalised = reinterpret_cast<float*>(counts + pitch);
  for (int first = 4 * threadIdx.x; first < pitch; first += 4 * kSampleThreads) {
    const float4 raw = *reinterpret_cast<const float4*>(logits + first);
    const int4 seen = *reinterpret_cast<const int4*>(counts + first);
    *reinterpret_cast<float4*>(penalised + first) = {one(raw.x, seen.x), one(raw.y, seen.y),
                                                     one(raw.z, seen.z), one(raw.w, seen.w)};
  }
  __syncthreads();
  return penalised;
}

// Each thread offers its best, and only the one whose offer was taken looks again.
inline void rank(const Logits& logits, float log_mass, int count, Alternative* ranked) {
  float2 offer = {}, winner = {-minus_infinity(), -1};
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    if (!i || offer.y == winner.y) offer = logits.own_best_after(winner);
    winner = best_of_block(offer);
    if (!threadIdx.x) ranked[i] = {int(winner.y), winner.x - logits.best - log_mass};
  }
}

inline int draw(const Logits& logits, const SamplingParams& params, int length) {
  const float reach = params.min_p > 0 ? fminf(-logf(params.min_p), kReach) : kReach;
  float threshold = fmaxf(logits.best - reach * logits.temperature, kLowest);
  if (params.top_k) threshold = logits.cutoff(threshold, false, params.top_k);
  if (params.top_p < 1) {
    threshold = logits.cutoff(threshold, true, params.top_p * logits.measure(threshold).y);
  }
  return logits.draw(threshold, mix(mix(params.seed) + length));
}

template <class Config>
__global__ void __launch_bounds__(kSampleThreads, 1)
    sample(const __grid_constant__ SampleArguments args) {
  wait_then_release();
  const int row = blockIdx.x, length = args.lengths[row];
  if (length <= 0) return;

  __shared__ float maxima[Config::kMaxTokens / 32];
  __shared__ SamplingParams params;
  __shared__ float raw_best, log_mass;  // thread 0's, kept here to spare registers
  if (threadIdx.x < sizeof(params) / 4) {
    reinterpret_cast<int*>(&params)[threadIdx.x] =
        reinterpret_cast<const int*>(args.sampling + row)[threadIdx.x];
  }
  const float* const raw = args.logits + 1ll * row * args.pitch;
  Logits logits = {raw, args.pitch, 1, maxima};
  int token = logits.scan();  // whose barriers also publish `params`
  const auto step = [&] { return unsigned(length - params.first_length) % args.history_steps; };
  const auto place = [&] { return step() * args.history_rows + row; };
  if (token >= 0 && params.scored) {
    const float total = logf(logits.measure(kLowest).y);
    if (!threadIdx.x) raw_best = logits.best, log_mass = total;
    rank(logits, total, params.alternatives, args.alternatives + place() * kMaxAlternatives);
  }
  if (token >= 0 && params.counts) {
    logits.row = penalise(raw, args.pitch, params);
    token = logits.scan();
  }
  logits.temperature = params.temperature;
  if (token >= 0 && params.forced) {
    token = args.tokens[row];
  } else if (token >= 0 && logits.temperature > 0) {
    token = draw(logits, params, length);
  }
  const bool stops = token == params.stop_tokens[threadIdx.x % 32];
  const bool ends = __syncthreads_or(token < 0 || stops || length >= params.last_length);
  if (threadIdx.x) return;
  args.tokens[row] = args.history[place()] = token;
  args.made[row] = step() + 1;
  if (params.scored) {
    args.logprobs[place()] = token < 0 ? not_a_number() : raw[token] - raw_best - log_mass;
  }
  if (token >= 0 && params.counts) params.counts[token] += 2;
  if (!ends) return;
  args.lengths[row] = 0;
  if (atomicAdd(args.countdown, -1) == 1) *args.ended = 1;
}

}  // namespace stepgraph
