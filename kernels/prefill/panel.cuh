// A panel is some queries', keys' or values' rows in shared memory, as wgmma reads them: in blocks
// of 128 bytes a row, whose 16-byte chunks are swizzled by the row.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "../numeric.cuh"

namespace stepgraph {

// Starts copying 16 bytes. If not `wanted`, it reads nothing and writes zeros.
inline void copy_or_zero(uint4& target, const char* source, bool wanted) {
  using Copy = cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>;
  Copy::copy(*reinterpret_cast<const uint4*>(source), target, wanted);
}

template <class T, int kRowCount, int kElements>
struct alignas(1024) Panel {
  static constexpr int kRows = kRowCount, kDim = kElements;
  static constexpr int kPerChunk = 16 / sizeof(T);
  static constexpr int kChunks = kDim / kPerChunk;
  static constexpr int kSteps = ceil_div(kChunks, 2);  // of a product along a row, ending in zeros
  static constexpr int kBlocks = ceil_div(kChunks, 8);
  static constexpr int kWarpRows = kRows / 4;

  uint4 chunks[kBlocks][kRows][8];

  const uint4& at(unsigned row, unsigned chunk) const {
    return chunks[chunk / 8][row][chunk % 8 ^ row % 8];
  }

  // Each of the producer's threads finds one row's address. This is its row, or kLargestInt / 2.
  static int own_row() {
    const int lane = threadIdx.x % 32;
    return lane < kWarpRows ? threadIdx.x / 32 * kWarpRows + lane : kLargestInt / 2;
  }

  // For the whole producer. A null row becomes zeros, so unused memory never meets a product.
  // The strides are a Pages struct's, and are not used if the rows are `kAligned`.
  template <class Stored, bool kAligned>
  void load(const char* own, long long chunk_stride, long long element_stride) {
    const unsigned lane = threadIdx.x % 32;
    constexpr bool kAsynchronous = kAligned && kSame<Stored, T>;
    constexpr int kTogether = kAsynchronous ? 8 : kAligned ? ceil_div(4, kBlocks) : 1;
#pragma unroll kTogether
    for (int i = 0; i < kWarpRows / 4; ++i) {
      const unsigned holder = 4 * i + lane / 8, row = threadIdx.x / 32 * kWarpRows + holder;
      const auto* source = reinterpret_cast<const char*>(
          __shfl_sync(kAllLanes, reinterpret_cast<unsigned long long>(own), holder));
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        const unsigned chunk = 8 * block + lane % 8;
        if (chunk >= 2 * kSteps) continue;
        uint4& target = const_cast<uint4&>(at(row, chunk));
        const bool wanted = source && chunk < kChunks;
        if constexpr (kAsynchronous) {
          copy_or_zero(target, source + 16 * chunk, wanted);
        } else if constexpr (kAligned) {
          const auto* bytes = reinterpret_cast<const uint2*>(source) + chunk;
          target = widened(wanted ? __ldg(bytes) : uint2{});
        } else {
          target = wanted ? gather<Stored>(source, chunk, chunk_stride, element_stride) : uint4{};
        }
      }
    }
  }

  template <class Stored, bool kAligned>
  void load(const char* own, const Pages& cache) {
    load<Stored, kAligned>(own, cache.chunk, cache.element);
  }

  template <bool kAligned>
  void load(const char* own, const Rows& rows) {
    load<T, kAligned>(own, kPerChunk * rows.element, rows.element);
  }

 private:
  // Both 16-bit types hold every FP8 number exactly.
  static unsigned widened(unsigned two) {
    const unsigned halves = widen(two);
    if constexpr (kSame<T, Float16>) return halves;
    const float2 pair = __half22float2(reinterpret_cast<const __half2&>(halves));
    return pack<Bfloat16>(pair.x, pair.y);
  }

  static uint4 widened(uint2 eight) {
    return {widened(eight.x), widened(eight.x >> 16), widened(eight.y), widened(eight.y >> 16)};
  }

  template <class Stored>
  static uint4 gather(const char* source, unsigned chunk, long long chunk_stride,
                      long long element_stride) {
    constexpr unsigned kSize = sizeof(Stored), kShared = sizeof(T) / kSize;  // a stored chunk
    using Bits = cute::conditional_t<kSize == 1, unsigned char,
                                     cute::conditional_t<kSize == 2, unsigned short, unsigned>>;
    source += chunk / kShared * chunk_stride + chunk % kShared * kPerChunk * element_stride;
    unsigned words[4] = {};
#pragma unroll
    for (int i = 0; i < kPerChunk; ++i, source += element_stride) {
      words[i * kSize / 4] |= unsigned(*reinterpret_cast<const Bits*>(source)) << i * kSize % 4 * 8;
    }
    if constexpr (kSize == 1) return widened(uint2{words[0], words[1]});
    return {words[0], words[1], words[2], words[3]};
  }
};

}  // namespace stepgraph
