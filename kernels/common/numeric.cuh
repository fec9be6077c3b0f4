// Element types and conversions between them.
#pragma once

#include <cutlass/numeric_conversion.h>

#include "operands.cuh"

namespace stepgraph {

using Bfloat16 = cutlass::bfloat16_t;
using Float16 = cutlass::half_t;
using Float8 = cutlass::float_e4m3_t;
using Float8E5M2 = cutlass::float_e5m2_t;
enum class DsMlaByte : unsigned char {};  // of a record; see kv_format.cuh
// Bytes whose scales are stored by slot; see formats/scaled.cuh.
enum class ScaledFloat8 : unsigned char {};
enum class ScaledInt8 : unsigned char {};
enum class Nvfp4Pair : unsigned char {};

template <class A, class B>
constexpr bool kSame = cutlass::platform::is_same<A, B>::value;

template <bool kFirst, class A, class B>
using Either = typename cutlass::platform::conditional<kFirst, A, B>::type;

constexpr float kLog2E = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;
constexpr float kLowest = -3.402823466e38f;

inline float minus_infinity() { return __int_as_float(0xff800000); }
inline float not_a_number() { return __int_as_float(0x7fffffff); }

// exp2f without its three instructions for results below 2^-126.
inline float power_of_two(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

inline float load_number(const char* address, int kind) {
  if (kind == kBfloat16) return float(*reinterpret_cast<const Bfloat16*>(address));
  if (kind == kFloat16) return float(*reinterpret_cast<const Float16*>(address));
  return *reinterpret_cast<const float*>(address);
}

inline void store_number(char* address, int kind, float value) {
  if (kind == kBfloat16) {
    *reinterpret_cast<Bfloat16*>(address) = Bfloat16(value);
  } else if (kind == kFloat16) {
    *reinterpret_cast<Float16*>(address) = Float16(value);
  } else {
    *reinterpret_cast<float*>(address) = value;
  }
}

inline float load_number(const VectorView& values, int i) {
  return values.data ? load_number(values.data + i * values.stride, values.kind) : values.constant;
}

// Two 16-bit numbers in a register, the first in the low half.
template <class T>
unsigned pack(float low, float high) {
  cutlass::Array<float, 2> pair;
  pair[0] = low;
  pair[1] = high;
  const auto packed = cutlass::NumericArrayConverter<T, float, 2>::convert(pair);
  return reinterpret_cast<const unsigned&>(packed);
}

// Moves a row of bfloat16 numbers, in pairs, to float16, which has less range. A power of two takes
// the largest to 2^14, so it is exact for all that matter beside that one.
struct Fp16Fit {
  unsigned exponent = 15;

  void see(unsigned pair) { exponent = max(exponent, max(pair >> 23 & 255, pair >> 7 & 255)); }
  // Among the aligned run of lanes that share the row.
  template <int kLanes>
  void agree() {
#pragma unroll
    for (int i = 1; i < kLanes; i *= 2) {
      exponent = max(exponent, __shfl_xor_sync(kAllLanes, exponent, i));
    }
  }
  unsigned apply(unsigned pair) const {
    const float factor = __uint_as_float((254 + 14 - exponent) << 23);
    return pack<Float16>(factor * __uint_as_float(pair << 16),
                         factor * __uint_as_float(pair & 0xffff0000));
  }
  float inverse() const { return __uint_as_float((exponent - 14) << 23); }
};

// Over aligned runs of kLanes lanes, or over every kStep-th lane of them.
template <int kLanes = 32, int kStep = 1>
float sum_lanes(float value) {
#pragma unroll
  for (int i = kStep; i < kLanes; i *= 2) value += __shfl_xor_sync(kAllLanes, value, i);
  return value;
}

template <int kLanes = 32, int kStep = 1>
float max_lanes(float value) {
#pragma unroll
  for (int i = kStep; i < kLanes; i *= 2)
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, i));
  return value;
}

}  // namespace stepgraph
