// The KV cache format policy: a specialization of KvFormat for each stored type, and the writer.
// Those whose scales are stored by slot are in formats/scaled.cuh.
#pragma once

#include "../common/numeric.cuh"
#include "block_table.cuh"

namespace stepgraph {

// What a stored number has a scale for, besides any in its own record.
enum Scaling { kByHead, kByToken, kByBlock };

template <class Stored>
constexpr Scaling kScaling = kSame<Stored, Nvfp4Pair>                                   ? kByBlock
                             : kSame<Stored, ScaledFloat8> || kSame<Stored, ScaledInt8> ? kByToken
                                                                                        : kByHead;

inline unsigned multiply_halves(unsigned a, unsigned b) {
  const __half2 product =
      __hmul2(reinterpret_cast<const __half2&>(a), reinterpret_cast<const __half2&>(b));
  return reinterpret_cast<const unsigned&>(product);
}

// Of a format whose tokens carry no scales.
struct NoScales {
  static NoScales of(const char*) { return {}; }
  float from_lane(int, int, int) const { return 1; }
};

// The queries' own type.
template <class Stored>
struct KvFormat {
  static constexpr int kBits = 8 * sizeof(Stored);
  template <class Query>
  using Operand = Query;  // the type that `decode` reaches most cheaply
  using Scales = NoScales;

  static constexpr int bytes(int dim) { return dim * sizeof(Stored); }  // of a head
  // A real value is the stored one times its head's scale.
  static float scale(const VectorView&, int) { return 1; }
  static Stored encode(Stored value, float) { return value; }
  // The two elements at the low end of `bits`, as 16-bit numbers of type T.
  template <class T>
  static unsigned decode(unsigned bits, float = 1) {
    return bits;
  }
};

// E4M3. Float16 holds each of its numbers exactly.
template <>
struct KvFormat<Float8> {
  static constexpr int kBits = 8;
  static constexpr int kNarrowDim = kMaxInt;  // how many of a head's elements have 8 bits
  template <class Query>
  using Operand = Float16;
  using Scales = NoScales;

  static constexpr int bytes(int dim) { return dim; }
  static float scale(const VectorView& scales, int head) { return load_number(scales, head); }
  static Float8 encode(Float8 value, float) { return value; }
  // It saturates, and keeps NaN.
  template <class Given>
  static Float8 encode(Given value, float scale) {
    return Float8::bitcast(__nv_cvt_float_to_fp8(float(value) / scale, __NV_SATFINITE, __NV_E4M3));
  }
  template <class T>
  static unsigned decode(unsigned bits, float = 1) {
    static_assert(kSame<T, Float16>);
    return to_halves(bits);
  }

  static unsigned to_halves(unsigned bytes) {
#if __CUDA_ARCH__ >= 890
    const unsigned short pair = bytes;
    const auto wide = cutlass::NumericArrayConverter<Float16, Float8, 2>::convert(
        reinterpret_cast<const cutlass::Array<Float8, 2>&>(pair));
    return reinterpret_cast<const unsigned&>(wide);
#else
    // No instruction does it, and CUTLASS's fallback loops. Moved into fp16's fields, the bits read
    // 2^8 too small. Adding 1 to a magnitude carries out only for NaN, which then sets the
    // exponent.
    const unsigned spread = __byte_perm(bytes, 0, 0x1404);
    const unsigned magnitude = spread & 0x7f007f00;
    const unsigned nan = ((magnitude + 0x01000100) & 0x80008000) >> 1;
    const unsigned small = (spread & 0x80008000) | magnitude >> 1 | nan;
    const __half2 wide = __hmul2(reinterpret_cast<const __half2&>(small), __float2half2_rn(256.f));
    return reinterpret_cast<const unsigned&>(wide);
#endif
  }
};

// E5M2, which is the high byte of a float16.
template <>
struct KvFormat<Float8E5M2> : KvFormat<Float8> {
  template <class Given>
  static Float8E5M2 encode(Given value, float scale) {
    return Float8E5M2::bitcast(
        __nv_cvt_float_to_fp8(float(value) / scale, __NV_SATFINITE, __NV_E5M2));
  }
  template <class T>
  static unsigned decode(unsigned bits, float = 1) {
    static_assert(kSame<T, Float16>);
    return __byte_perm(bits, 0, 0x1404);
  }
};

// DeepSeek's record of a latent token, "fp8_ds_mla": 512 E4M3 numbers, a float32 scale for each 128
// of them, and 64 bfloat16 numbers.
constexpr int kDsMlaDim = 576;
constexpr int kDsMlaNarrow = 512;
constexpr int kDsMlaBlock = 128;
constexpr int kDsMlaTail = 528;  // in bytes

template <>
struct KvFormat<DsMlaByte> {
  static constexpr int kBits = 8, kNarrowDim = kDsMlaNarrow, kTailOffset = kDsMlaTail;
  // A key's blocks have different scales, so they cannot be left to its scores. Rounded to
  // bfloat16, the scaled elements would move the results by over 1%.
  template <class Query>
  using Operand = Float16;

  struct Scales {
    float4 all;

    static Scales of(const char* record) {
      return {record ? __ldg(reinterpret_cast<const float4*>(record + kNarrowDim)) : float4{}};
    }
    float from_lane(int block, int lane, int width) const {
      const float each[] = {all.x, all.y, all.z, all.w};
      return __shfl_sync(kAllLanes, each[block], lane, width);
    }
  };

  static constexpr int bytes(int dim) { return kTailOffset + 2 * (dim - kNarrowDim); }
  static float scale(const VectorView&, int) { return 1; }
  // A scale is small, so its product with 2^8 keeps more bits. The elements' with 2^-8 are exact.
  template <class T>
  static unsigned decode(unsigned bits, float scale) {
    const unsigned small =
        multiply_halves(KvFormat<Float8>::decode<T>(bits), pack<T>(0x1p-8f, 0x1p-8f));
    return multiply_halves(small, pack<T>(0x1p8f * scale, 0x1p8f * scale));
  }
  // What overflows becomes NaN: an infinity would hide its key or not, by the sign of its product.
  static unsigned decode_tail(unsigned pair) {
    const __half2 x =
        __floats2half2_rn(__uint_as_float(pair << 16), __uint_as_float(pair & ~0xffff));
    const __half2 finite = __hfma2(x, __float2half2_rn(0), x);
    return reinterpret_cast<const unsigned&>(finite);
  }

  // For a whole block of warps. A block of elements is scaled so that its largest is E4M3's.
  static void write(const TensorView& token, int head, char* record) {
    const auto given = [&](int element) { return *locate<Bfloat16>(token, 0, 0, head, element); };
    const int lane = threadIdx.x % 32;
    for (int block = threadIdx.x / 32; block < kNarrowDim / kDsMlaBlock; block += blockDim.x / 32) {
      const int first = block * kDsMlaBlock + 4 * lane;
      float values[4], largest = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) largest = fmaxf(largest, fabsf(values[i] = given(first + i)));
      const float scale = fmaxf(max_lanes(largest) / 448, 0x1p-126f);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        record[first + i] = KvFormat<Float8>::encode(values[i], scale).raw();
      if (lane == 0) reinterpret_cast<float*>(record + kNarrowDim)[block] = scale;
    }
    for (int i = threadIdx.x; i < kDsMlaDim - kNarrowDim; i += blockDim.x) {
      reinterpret_cast<Bfloat16*>(record + kTailOffset)[i] = given(kNarrowDim + i);
    }
  }
};

// For a whole block: writes all heads of `token`, the first of its view, to a slot of the cache, or
// with `kGather` reads them back. Both types may be uint4, with `dim` and the strides in those.
template <class Given, class Stored, bool kGather = false>
void move_token(const TensorView& token, const PagedView& cache, Slot slot,
                const VectorView& scales, const ScaleView& slot_scales, int heads, int dim) {
  if constexpr (kSame<Stored, DsMlaByte>) {
    for (int head = 0; head < heads; ++head) {
      KvFormat<Stored>::write(token, head, slot.in(cache, head));
    }
  } else if constexpr (kScaling<Stored> != kByHead) {
    using Format = KvFormat<Stored>;
    using Scale = typename Format::Scale;
    for (int head = threadIdx.x / 32; head < heads; head += blockDim.x / 32) {
      Scale* const own =
          reinterpret_cast<Scale*>(locate(slot_scales, slot.page, slot.offset, head));
      Format::quantize(
          dim, Format::scale(scales, head),
          [&](int element) { return float(*locate<Given>(token, 0, 0, head, element)); },
          [&](int i, Stored byte) {
            *locate<Stored>(cache, slot.page, slot.offset, head, i) = byte;
          },
          [&](int i, Scale scale) { own[i] = scale; });
    }
  } else {
    for (int i = threadIdx.x; i < heads * dim; i += blockDim.x) {
      const int head = i / dim, element = i % dim;
      Given& given = *locate<Given>(token, 0, 0, head, element);
      Stored& stored = *locate<Stored>(cache, slot.page, slot.offset, head, element);
      if constexpr (kGather) {
        given = stored;
      } else {
        stored = KvFormat<Stored>::encode(given, KvFormat<Stored>::scale(scales, head));
      }
    }
  }
}

}  // namespace stepgraph
