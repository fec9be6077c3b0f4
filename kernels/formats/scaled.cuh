// The KV cache formats whose scales are stored by slot. Besides what kv_format.cuh describes, each
// has a `Scale`, `scale_count(dim)` of which belong to a token's head, and these two:
//
// `quantize(dim, scale, given, store, store_scale)`, for a whole warp, reads a head as
// `given(element)`, and calls `store(index, byte)` and `store_scale(index, scale)`.
// `dequantize<T>(words, scale)` gives eight elements as 16-bit numbers.
#pragma once

#include "../attention/kv_format.cuh"

namespace stepgraph {

// An infinite scale would hide a key or not, by the sign of its product.
inline float finite_or_nan(float scale) { return fmaf(scale, 0, scale); }

// The largest magnitude is found among the bits, where NaN is larger than any number.
inline unsigned magnitude_bits(float value) { return __float_as_uint(value) & kMaxInt; }

template <int kLanes>
float largest_magnitude(unsigned bits) {
#pragma unroll
  for (int i = 1; i < kLanes; i *= 2) bits = max(bits, __shfl_xor_sync(kAllLanes, bits, i));
  return __uint_as_float(bits);
}

// E4M3 or int8, with a float32 scale for each token and head. It rounds as vLLM does.
template <class Stored>
struct TokenScaled {
  static constexpr bool kInteger = kSame<Stored, ScaledInt8>;
  static constexpr int kBits = 8;
  static constexpr float kLargest = kInteger ? 127 : 448, kLeastScale = 1e-6f;
  template <class Query>
  using Operand = Float16;
  using Scales = NoScales;
  using Scale = float;

  static constexpr int bytes(int dim) { return dim; }
  static constexpr int scale_count(int) { return 1; }
  static int scale_index(int) { return 0; }
  static float scale(const VectorView&, int) { return 1; }

  // Without the token's scale.
  template <class T>
  static unsigned decode(unsigned bits) {
    static_assert(kSame<T, Float16>);
    if constexpr (!kInteger) return KvFormat<Float8>::to_halves(bits);
    // From 1024 on, float16 counts in ones, so these are 1152 more than the integers.
    const unsigned biased = __byte_perm(bits, 0, 0x4140) ^ 0x64806480;
    const __half2 pair = __hsub2(reinterpret_cast<const __half2&>(biased), __float2half2_rn(1152));
    return reinterpret_cast<const unsigned&>(pair);
  }

  template <class T>
  static uint4 dequantize(const unsigned (&words)[2], float scale) {
    scale = finite_or_nan(scale);
    const auto two = [=](unsigned bits) {
      const unsigned halves = decode<Float16>(bits);
      const float2 pair = __half22float2(reinterpret_cast<const __half2&>(halves));
      return pack<T>(pair.x * scale, pair.y * scale);
    };
    return {two(words[0]), two(words[0] >> 16), two(words[1]), two(words[1] >> 16)};
  }

  template <class Given, class Store, class StoreScale>
  static void quantize(int dim, float, Given given, Store store, StoreScale store_scale) {
    const int lane = threadIdx.x % 32;
    unsigned bits = 0;
    for (int i = lane; i < dim; i += 32) bits = max(bits, magnitude_bits(given(i)));
    float scale = largest_magnitude<32>(bits) / kLargest;
    if (scale < kLeastScale) scale = kLeastScale;
    const float inverse = 1 / scale;
    for (int i = lane; i < dim; i += 32) {
      const float value = __fmul_rn(given(i), inverse);
      if constexpr (kInteger) {
        store(i, Stored(__float2int_rz(value + copysignf(0.5f, value)) & 255));
      } else {
        store(i, Stored(KvFormat<Float8>::encode(value, 1).raw()));
      }
    }
    if (lane == 0) store_scale(0, scale);
  }
};

template <>
struct KvFormat<ScaledFloat8> : TokenScaled<ScaledFloat8> {};
template <>
struct KvFormat<ScaledInt8> : TokenScaled<ScaledInt8> {};

// NVFP4: two E2M1 numbers a byte, the even one low, and an E4M3 scale for each block of elements.
// It rounds as FlashInfer does.
constexpr int kNvfp4Block = 16;

template <>
struct KvFormat<Nvfp4Pair> {
  static constexpr int kBits = 4;
  // Moved into float16's fields, an element reads this much too small. Its product with a block's
  // scale is a multiple of 2^-24, and so still exact.
  static constexpr float kShortfall = 0x1p14f;
  template <class Query>
  using Operand = Float16;
  using Scales = NoScales;
  using Scale = unsigned char;

  static constexpr int bytes(int dim) { return dim / 2; }
  static constexpr int scale_count(int dim) { return dim / kNvfp4Block; }
  static int scale_index(int element) { return element / kNvfp4Block; }
  static float scale(const VectorView& scales, int head) {
    return finite_or_nan(kShortfall * load_number(scales, head));
  }

  // `pairs[i]` is elements i and i + 4 of `word`, times the two float16 `scales`.
  static void decode(unsigned word, unsigned scales, unsigned (&pairs)[4]) {
    // Each byte has a sign in bit 7, and an exponent and a mantissa in bits 3 to 1.
    const unsigned even = with_signs(word << 1, word << 4), odd = with_signs(word >> 3, word);
    const unsigned placed[] = {even << 8, odd << 8, even, odd};
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i] = multiply_halves(placed[i] & 0x8e008e00, scales);
  }

  template <class T>
  static uint4 dequantize(const unsigned (&words)[1], Scale scale) {
    static_assert(kSame<T, Float16>);
    unsigned pairs[4];
    decode(words[0], KvFormat<Float8>::to_halves(scale * 0x101), pairs);
    return {__byte_perm(pairs[0], pairs[1], 0x5410), __byte_perm(pairs[2], pairs[3], 0x5410),
            __byte_perm(pairs[0], pairs[1], 0x7632), __byte_perm(pairs[2], pairs[3], 0x7632)};
  }

  // A lane takes a byte. `scale` is that of `scale()`.
  template <class Given, class Store, class StoreScale>
  static void quantize(int dim, float scale, Given given, Store store, StoreScale store_scale) {
    constexpr int kLanes = kNvfp4Block / 2;
    scale *= 1 / kShortfall;
#pragma unroll 1
    for (int first = 0; first < dim / 2; first += 32) {
      const int byte = first + threadIdx.x % 32;
      const bool live = byte < dim / 2;
      const float even = live ? given(2 * byte) : 0, odd = live ? given(2 * byte + 1) : 0;
      const float largest =
          largest_magnitude<kLanes>(max(magnitude_bits(even), magnitude_bits(odd)));
      const Float8 block = KvFormat<Float8>::encode(largest, largest == 0 ? 1 : 6 * scale);
      const unsigned halves = KvFormat<Float8>::to_halves(block.raw());
      const float step = __low2float(reinterpret_cast<const __half2&>(halves)) * scale;
      const float inverse = step == 0 ? 0 : 1 / step;
      if (live) store(byte, Nvfp4Pair(nearest(even * inverse) | nearest(odd * inverse) << 4));
      if (live && byte % kLanes == 0) store_scale(byte / kLanes, block.raw());
    }
  }

 private:
  // Left to itself, the compiler spreads the masks of `decode` over both sides of this choice.
  static unsigned with_signs(unsigned bytes, unsigned signs) {
    unsigned chosen;
    asm("lop3.b32 %0, %1, %2, 0x80808080, 0xd8;" : "=r"(chosen) : "r"(bytes), "r"(signs));
    return chosen;
  }

  // Of 0, 0.5, 1, 1.5, 2, 3, 4 and 6, with ties to the even one.
  static unsigned nearest(float value) {
    const float x = fabsf(value);
    const unsigned code = (x > 0.25f) + (x >= 0.75f) + (x > 1.25f) + (x >= 1.75f) + (x > 2.5f) +
                          (x >= 3.5f) + (x > 5);
    return code | __float_as_uint(value) >> 31 << 3;
  }
};

}  // namespace stepgraph
