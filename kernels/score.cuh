// From a product of a query and a key to a base-2 score: scale, soft cap, ALiBi.
#pragma once

#include "numeric.cuh"

namespace stepgraph {

template <class Config>
class ScoreRule {
 public:
  ScoreRule(float scale, float soft_cap)
      : factor(scale * (Config::kSoftCap ? 1 / soft_cap : kLog2E)), cap(kLog2E * soft_cap) {}

  static float slope_of(const Values& slopes, int head) {
    return Config::kAlibi ? kLog2E * load_number(slopes, head) : 0;
  }

  // `steepness` is the derivative of the soft cap.
  float apply(float product, float slope, int distance, float& steepness) const {
    float score = product * factor;
    steepness = 1;
    if constexpr (Config::kSoftCap) {
      // tanh.approx is off by up to 2^-11 of the cap, which is percents of a probability.
      const float bent = tanhf(score);
      steepness -= bent * bent;
      score = cap * bent;
    }
    if constexpr (Config::kAlibi) score -= slope * distance;
    return score;
  }

  float apply(float product, float slope, int distance) const {
    float unused;
    return apply(product, slope, distance, unused);
  }

 private:
  const float factor, cap;
};

}  // namespace stepgraph
