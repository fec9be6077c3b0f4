// From a product of a query and a key to a base-2 score: scale, soft cap, ALiBi, and the
// user's own expression.
#pragma once

#include "../common/numeric.cuh"

namespace stepgraph {

struct ScoreParams {
  VectorView alibi_slopes;
  float scale;
  float soft_cap;
  long long slope_row;  // bytes from one row's slopes to the next one's
  const float* data;    // optional
  int slope_rows;
  int data_size;
};

// Whose score it is.
struct ScoreSite {
  int row, head, q_pos, k_pos;
};

template <class Config>
class ScoreRule {
  // The user's expression takes natural units.
  static constexpr float kUnit = Config::kScore ? 1 : kLog2E;

 public:
  explicit ScoreRule(const ScoreParams& params, float k_scale = 1)
      : factor(Config::kSoftCap ? finite(params.scale * k_scale * (1 / params.soft_cap))
                                : params.scale * k_scale * kUnit),
        cap(kUnit * params.soft_cap) {}

  // NaN for a row that the slopes do not have.
  static float slope_of(const ScoreParams& params, int row, int head) {
    VectorView slopes = params.alibi_slopes;
    if constexpr (Config::kRowSlopes) {
      if (row >= params.slope_rows) return not_a_number();
      slopes.data += row * params.slope_row;
    }
    return Config::kAlibi ? kUnit * load_number(slopes, head) : 0;
  }

  // With `kScore`, what `apply` gives goes through this, and is then multiplied by kLog2E. If it
  // `kReadsData`, it may be asked only of a key that the query sees.
  static float rewrite(const ScoreParams& params, float score, const ScoreSite& at) {
    return Config::Score::expression(score, at.row, at.head, at.q_pos, at.k_pos, params.data);
  }
  static float rewrite_derivative(const ScoreParams& params, float score, const ScoreSite& at) {
    return Config::Score::derivative(score, at.row, at.head, at.q_pos, at.k_pos, params.data);
  }

  // `derivative` is the derivative of the soft cap.
  float apply(float product, float slope, int distance, float& derivative) const {
    float score = product * factor;
    derivative = 1;
    if constexpr (Config::kSoftCap) {
      // tanh.approx is off by up to 2^-11 of the cap, which is percents of a probability.
      const float tanh = tanhf(score);
      derivative -= tanh * tanh;
      score = cap * tanh;
    }
    if constexpr (Config::kAlibi) score = fmaf(-slope, distance, score);
    return score;
  }

  float apply(float product, float slope, int distance) const {
    float unused;
    return apply(product, slope, distance, unused);
  }

 private:
  // Under a tiny cap the factor overflows, and would turn a product of 0 into NaN.
  static float finite(float x) { return isinf(x) ? copysignf(kLowest, x) : x; }

  const float factor, cap;
};

}  // namespace stepgraph
