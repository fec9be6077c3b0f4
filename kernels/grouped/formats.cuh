// How weights are stored, and how a lane widens 8 adjacent ones in its registers.
//
// A feature's weights lie in order, as checkpoints have them, with the first of two 4-bit numbers
// in a byte's low half. bfloat16 holds every small number exactly, so scales are left to multiply
// the float32 sums. They lie as [group of the depth][feature]. `widen` gives the numbers
// 2^kShortfall too small, for its caller to make up where that costs least.
#pragma once

#include "../common/numeric.cuh"

namespace stepgraph {

// The activations' type; E4M3; E2M1 with E8M0 scales; or unsigned integers with a zero point.
enum WeightFormat { kPlain, kFp8, kMxfp4, kInt4 };

template <class T>
struct Eight;

template <>
struct alignas(16) Eight<Bfloat16> {
  unsigned pairs[4];
  float operator[](int i) const {
    return __uint_as_float(i % 2 ? pairs[i / 2] & 0xffff0000 : pairs[i / 2] << 16);
  }
};

template <>
struct alignas(16) Eight<float> {
  float values[8];
  float operator[](int i) const { return values[i]; }
};

// On both halves. It keeps subnormal numbers.
inline unsigned fma_pairs(unsigned a, unsigned b, unsigned c) {
  unsigned result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// Multiplies both halves by 2^kExponent.
template <int kExponent>
unsigned raised(unsigned pair) {
  return fma_pairs(pair, ((127 + kExponent) << 7) * 0x10001u, 0x80008000);
}

template <int kExponent, class T>
Eight<T> raised(Eight<T> eight) {
  if constexpr (kExponent != 0) {
#pragma unroll
    for (unsigned& pair : eight.pairs) pair = raised<kExponent>(pair);
  }
  return eight;
}

// The halves of a word's i-th byte, at bits 0 and 16. A selector of 8 spreads a top bit, here 0.
inline unsigned nibbles(unsigned word, int i) {
  unsigned pair;
  asm("prmt.b32 %0, %1, %2, %3;"
      : "=r"(pair)
      : "r"(word & 0x0f0f0f0f), "r"(word >> 4 & 0x0f0f0f0f), "r"(0x8480 + 0x101 * i));
  return pair;
}

template <int kFormat, class Element>
struct Weights;

template <class Element>
struct Weights<kPlain, Element> {
  static constexpr int kBits = 8 * sizeof(Element), kScaleBytes = 0, kShortfall = 0;
  using Wide = Eight<Element>;

  explicit Weights(const char*) {}
  float scale() const { return 1; }
  Wide widen(const char* source) const { return *reinterpret_cast<const Wide*>(source); }
};

// The bits are moved into bfloat16's fields. None is NaN.
template <class Element>
struct Weights<kFp8, Element> {
  static constexpr int kBits = 8, kScaleBytes = 4, kShortfall = 120;
  using Wide = Eight<Bfloat16>;
  float factor;

  explicit Weights(const char* scale) : factor(*reinterpret_cast<const float*>(scale)) {}
  float scale() const { return factor; }
  Wide widen(const char* source) const {
    const uint2 words = *reinterpret_cast<const uint2*>(source);
    Wide wide;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const unsigned high = __byte_perm(i < 2 ? words.x : words.y, 0, i % 2 ? 0x3424 : 0x1404);
      wide.pairs[i] = (high & 0x80008000) | (high >> 4 & 0x07f007f0);
    }
    return wide;
  }
};

// One product puts a nibble both at the sign and at the exponent's end.
template <class Element>
struct Weights<kMxfp4, Element> {
  static constexpr int kBits = 4, kScaleBytes = 1, kShortfall = 126;
  using Wide = Eight<Bfloat16>;
  unsigned exponent;

  explicit Weights(const char* scale) : exponent(*reinterpret_cast<const unsigned char*>(scale)) {}
  float scale() const { return __uint_as_float(exponent << 23); }
  Wide widen(const char* source) const {
    const unsigned word = *reinterpret_cast<const unsigned*>(source);
    Wide wide;
#pragma unroll
    for (int i = 0; i < 4; ++i) wide.pairs[i] = nibbles(word, i) * 0x1040 & 0x81c081c0;
    return wide;
  }
};

// A scale is a float32 whose last 4 bits are the zero point. As bfloat16 a nibble counts in
// units of 2^-133, and times 2^127 in 64ths.
template <class Element>
struct Weights<kInt4, Element> {
  static constexpr int kBits = 4, kScaleBytes = 4, kShortfall = 0;
  using Wide = Eight<Bfloat16>;
  unsigned bits;

  explicit Weights(const char* scale) : bits(*reinterpret_cast<const unsigned*>(scale)) {}
  float scale() const { return 64 * __uint_as_float(bits & ~15u); }
  Wide widen(const char* source) const {
    const unsigned word = *reinterpret_cast<const unsigned*>(source);
    const unsigned minus_zero_point = raised<127>((0x8000 | (bits & 15)) * 0x10001u);
    Wide wide;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      wide.pairs[i] = fma_pairs(nibbles(word, i), 0x7f007f00, minus_zero_point);
    }
    return wide;
  }
};

}  // namespace stepgraph
