// A shared-memory tile of queries, keys or values, as wgmma reads them: in blocks
// of 128 bytes a row, whose 16-byte chunks are swizzled by the row.
#pragma once

#include "../attention/kv_format.cuh"
#include "../common/async_copy.cuh"
#include "pipeline.cuh"

namespace stepgraph::prefill {

template <class T, int kRowCount, int kElements>
struct alignas(1024) SmemTile {
  static constexpr int kRows = kRowCount, kDim = kElements;
  static constexpr int kPerChunk = 16 / sizeof(T);
  static constexpr int kChunks = kDim / kPerChunk;
  static constexpr int kSteps = ceil_div(kChunks, 2);  // of an MMA along a row, ending in zeros
  static constexpr int kBlocks = ceil_div(kChunks, 8);

  uint4 chunks[kBlocks][kRows][8];

  const uint4& at(unsigned row, unsigned chunk, int first_block = 0) const {
    return chunks[first_block + chunk / 8][row][chunk % 8 ^ row % 8];
  }

  // Eight of the producer's threads copy every 16th row, and each finds the address of one of them.
  // This is that row, or kMaxInt / 2 for a thread that has none.
  static int own_row() {
    return threadIdx.x % 8 < kRows / 16 ? threadIdx.x / 8 + threadIdx.x % 8 * 16 : kMaxInt / 2;
  }

  // The address of this thread's i-th row.
  static const char* from_owner(const char* own, int i) {
    return reinterpret_cast<const char*>(
        __shfl_sync(kAllLanes, reinterpret_cast<unsigned long long>(own), i, 8));
  }

  // For the whole producer. A null row becomes zeros, so unused memory never meets an MMA.
  // The strides are a PagedView struct's, and are not used if the rows are `kAligned`.
  template <class Stored, bool kAligned>
  void load(const char* own, long long chunk_stride, long long element_stride) {
    constexpr int kTogether = kAligned ? 8 : 1;
    static_assert(!kAligned || kSame<Stored, T>, "see fetch_narrow");
    const unsigned lane = threadIdx.x % 8;
    uint4* const first = const_cast<uint4*>(&at(threadIdx.x / 8, lane));
#pragma unroll kTogether
    for (int i = 0; i < kRows / 16; ++i) {
      const char* source = from_owner(own, i);
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        const unsigned chunk = 8 * block + lane;
        if (chunk >= 2 * kSteps) continue;
        uint4& target = first[(block * kRows + 16 * i) * 8];
        const bool valid = source && chunk < kChunks;
        if constexpr (kAligned) {
          copy_or_zero(target, source + 16 * lane + 128 * block, valid);
        } else {
          target = valid ? gather<Stored>(source, chunk, chunk_stride, element_stride) : uint4{};
        }
      }
    }
    if constexpr (!kAligned) fence_for_wgmma();
  }

  template <class Stored, bool kAligned>
  void load(const char* own, const PagedView& cache) {
    load<Stored, kAligned>(own, cache.chunk, cache.element);
  }

  // For the whole producer: starts copying aligned 8-bit rows. Each 128 bytes land in the first of
  // the two lines that they will fill: spread over both, every 16 would be a request of their own.
  // A record's tail has 16 bits.
  template <class Stored>
  void fetch_narrow(const char* own) {
    constexpr int kPairs = kNarrowPairs<Stored>;
    const unsigned lane = threadIdx.x % 8;
#pragma unroll
    for (int i = 0; i < kRows / 16; ++i) {
      const char* source = from_owner(own, i);
#pragma unroll
      for (int pass = 0; pass < ceil_div(kPairs, 8); ++pass) {
        const unsigned pair = 8 * pass + lane;
        if (pair < kPairs) copy_or_zero(landed(i, pass), source + 16 * pair, source);
      }
      if constexpr (kPairs < kSteps) {
        static_assert(kChunks == 2 * kPairs + 8);
        copy_or_zero(tail(i), source + KvFormat<Stored>::kTailOffset + 16 * lane, source);
      }
    }
  }

  // `own` are the scales of `own_row`, one for each 128 elements.
  template <class Stored>
  void widen(const typename KvFormat<Stored>::Scales& own) {
    constexpr int kPairs = kNarrowPairs<Stored>;
    constexpr int kTogether = kRows < 64 ? kRows / 16 : 4;  // loads in flight
    const bool odd = threadIdx.x / 4 % 2;
#pragma unroll
    for (int pass = 0; pass < ceil_div(kPairs, 8); ++pass) {
      const unsigned pair = 8 * pass + threadIdx.x % 8;
#pragma unroll 1
      for (int first = 0; first < kRows / 16; first += kTogether) {
        uint4 raw[kTogether];
#pragma unroll
        for (int i = 0; i < kTogether; ++i) raw[i] = landed(first + i, pass);
        __syncwarp();  // a thread writes where others have read
#pragma unroll
        for (int i = 0; i < kTogether; ++i) {
          const uint2 low = {raw[i].x, raw[i].y}, high = {raw[i].z, raw[i].w};
          const float scale = own.from_lane(pass, first + i, 8);
          if (pair >= kPairs) continue;
          filled(first + i, pass, 0) = widened<Stored>(odd ? high : low, scale);
          filled(first + i, pass, 1) = widened<Stored>(odd ? low : high, scale);
        }
      }
    }
    if constexpr (kPairs < kSteps) {
      const auto two = KvFormat<Stored>::decode_tail;
#pragma unroll
      for (int i = 0; i < kRows / 16; ++i) {
        const uint4 x = tail(i);
        tail(i) = {two(x.x), two(x.y), two(x.z), two(x.w)};
      }
    }
    fence_for_wgmma();
  }

  // For the four threads that hold a bfloat16 row in an MMA: turns it into float16 in place, moved
  // into that type's range by a power of two. Returns the inverse of that.
  float fit_to_fp16(unsigned row) {
    const auto each_chunk = [&](auto visit) {
#pragma unroll 4
      for (unsigned chunk = threadIdx.x % 4; chunk < kChunks; chunk += 4) {
        visit(const_cast<uint4&>(at(row, chunk)));
      }
    };
    Fp16Fit fit;
    each_chunk([&](uint4 x) { fit.see(x.x), fit.see(x.y), fit.see(x.z), fit.see(x.w); });
    fit.agree<4>();
    each_chunk([&](uint4& target) {
      const uint4 x = target;
      target = {fit.apply(x.x), fit.apply(x.y), fit.apply(x.z), fit.apply(x.w)};
    });
    return fit.inverse();
  }

  template <bool kAligned>
  void load(const char* own, const TensorView& rows) {
    load<T, kAligned>(own, kPerChunk * rows.element, rows.element);
  }

 private:
  template <class Stored>
  static constexpr int kNarrowPairs =
      KvFormat<Stored>::kNarrowDim < kDim ? KvFormat<Stored>::kNarrowDim / 16 : kSteps;

  uint4& landed(int i, int pass) {
    return const_cast<uint4*>(
        &at(threadIdx.x / 8, threadIdx.x % 8))[(2 * pass * kRows + 16 * i) * 8];
  }

  // One of a pair of chunks in the thread's i-th row. Half of a row's threads take the odd chunk
  // first, so that the eight use different banks.
  uint4& filled(int i, int pass, unsigned which) {
    const unsigned chunk = threadIdx.x % 8 * 2 + (threadIdx.x / 4 + which) % 2;
    return const_cast<uint4*>(&at(threadIdx.x / 8, chunk))[(2 * pass * kRows + 16 * i) * 8];
  }

  // The thread's chunk of the last block of its i-th row.
  uint4& tail(int i) {
    return const_cast<uint4&>(at(threadIdx.x / 8 + 16 * i, kChunks - 8 + threadIdx.x % 8));
  }

  template <class Stored>
  static uint4 widened(uint2 eight, float scale = 1) {
    const auto two = [=](unsigned bits) {
      return KvFormat<Stored>::template decode<T>(bits, scale);
    };
    return {two(eight.x), two(eight.x >> 16), two(eight.y), two(eight.y >> 16)};
  }

  template <class Stored>
  static uint4 gather(const char* source, unsigned chunk, long long chunk_stride,
                      long long element_stride) {
    constexpr unsigned kSize = sizeof(Stored), kShared = sizeof(T) / kSize;  // a stored chunk
    using Bits = Either<kSize == 1, unsigned char, Either<kSize == 2, unsigned short, unsigned>>;
    source += chunk / kShared * chunk_stride + chunk % kShared * kPerChunk * element_stride;
    unsigned words[4] = {};
#pragma unroll
    for (int i = 0; i < kPerChunk; ++i, source += element_stride) {
      words[i * kSize / 4] |= unsigned(*reinterpret_cast<const Bits*>(source)) << i * kSize % 4 * 8;
    }
    if constexpr (kSize == 1) return widened<Stored>(uint2{words[0], words[1]});
    return {words[0], words[1], words[2], words[3]};
  }
};

}  // namespace stepgraph::prefill
