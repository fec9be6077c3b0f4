// A tile's scales in shared memory, for the formats that store them by slot.
#pragma once

#include "../formats/scaled.cuh"
#include "tiles.cuh"

namespace stepgraph::decode {

template <class Stored, int kDim>
constexpr int scale_bytes() {
  using Format = KvFormat<Stored>;
  if constexpr (kScaling<Stored> == kByHead) {
    return 0;
  } else {
    return Format::scale_count(kDim) * sizeof(typename Format::Scale);
  }
}

// [word][token]. A word is a token's scale, or the block scales of what one ldmatrix reads of it.
template <class Stored, int kDim>
struct ScaleTile {
  static constexpr int kTokenBytes = scale_bytes<Stored, kDim>();
  static constexpr int kWords = ceil_div(kTokenBytes, 4);
  static constexpr int kBytes = 4 * kWords * kTileTokens;

  static int offset(unsigned token, unsigned byte) {
    return (byte / 4 * kTileTokens + token) * 4 + byte % 4;
  }

  // For a team, of which each thread has the `source` of token `thread % kTileTokens`.
  template <int kThreads, bool kAligned>
  static void copy(char* tile, const char* source, unsigned thread, bool valid) {
    constexpr int kUnit = kAligned ? 4 : 1, kStep = kUnit * kThreads / kTileTokens;
#pragma unroll
    for (int base = 0; base < 4 * kWords; base += kStep) {
      const unsigned byte = base + thread / kTileTokens * kUnit;
      if (base + kStep > 4 * kWords && byte >= 4 * kWords) continue;
      char* const target = tile + offset(thread % kTileTokens, byte);
      if constexpr (kAligned) {
        copy_word(target, source + byte, valid);
      } else {
        *target = valid && byte < kTokenBytes ? source[byte] : 0;
      }
    }
  }
};

// The scales of the two tokens whose scores a thread holds. They multiply the scores and the
// weights, which are far fewer than the elements.
struct TokenScales {
  float of[2];

  TokenScales(const char* tile, unsigned lane) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      of[half] = finite_or_nan(reinterpret_cast<const float*>(tile)[lane / 4 + 8 * half]);
    }
  }

  template <int kTiles>
  void apply(float (&scores)[kTiles][4]) const {
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) scores[i / 4][i % 4] *= of[i % 4 / 2];
  }

  // Of the next power of two above a scale. The limits keep a softmax's total within float32.
  float exponent(int half) const {
    const unsigned biased = min(max(magnitude_bits(of[half]) >> 23, 126u - 24), 126u + 100);
    return __uint_as_float(__float_as_uint(0x1p23f) | biased) - (0x1p23f + 126);
  }
};

// The float16 block scales for one ldmatrix of NVFP4, in the order of its four registers.
struct BlockScales {
  unsigned of[4];

  // A register holds eight elements of token lane / 4, or of that + 8.
  static BlockScales of_keys(const char* tile, int word, unsigned lane) {
    const unsigned* words = reinterpret_cast<const unsigned*>(tile) + word * kTileTokens + lane / 4;
    const unsigned both = __byte_perm(words[0], words[8], lane % 4 < 2 ? 0x6240 : 0x7351);
    BlockScales scales;
#pragma unroll
    for (int chunk = 0; chunk < 2; ++chunk) {
      const unsigned halves = KvFormat<Float8>::to_halves(both >> 16 * chunk);
      const __half2& pair = reinterpret_cast<const __half2&>(halves);
      const __half2 low = __low2half2(pair), high = __high2half2(pair);
      scales.of[2 * chunk] = reinterpret_cast<const unsigned&>(low);
      scales.of[2 * chunk + 1] = reinterpret_cast<const unsigned&>(high);
    }
    return scales;
  }

  // Transposed, it holds four elements of token 2 * (lane % 4) and of the next, or of those + 8.
  static BlockScales of_values(const char* tile, int word, unsigned lane) {
    const uint2* pairs = reinterpret_cast<const uint2*>(tile) + word * kTileTokens / 2 + lane % 4;
    BlockScales scales;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint2 words = pairs[4 * half];
      const unsigned both = __byte_perm(words.x, words.y, lane < 16 ? 0x6240 : 0x7351);
      scales.of[half] = KvFormat<Float8>::to_halves(both);
      scales.of[2 + half] = KvFormat<Float8>::to_halves(both >> 16);
    }
    return scales;
  }
};

}  // namespace stepgraph::decode
