// Fills a tile from a KV cache whose scales are stored by slot. The producer reads it into
// registers and applies those scales, so the consumers see 16-bit keys and values.
//
// A score magnifies the rounding of its key. So a key takes only the exponent of its token's scale,
// which is exact, and the consumers multiply its scores by the mantissa.
#pragma once

#include "../formats/scaled.cuh"
#include "smem_tile.cuh"

namespace stepgraph::prefill {

struct ScaledRow {
  const char* elements;  // null for a row of zeros
  const char* scales;
};

// Returns the scale's sign and exponent. The mantissa is from 1 to 2 even if it is 0 or not finite.
inline float split_scale(float scale, float& mantissa) {
  constexpr unsigned kFraction = 0x007fffff;
  mantissa = __uint_as_float((__float_as_uint(scale) & kFraction) | __float_as_uint(1));
  return __uint_as_float(__float_as_uint(scale) & ~kFraction);
}

// For the whole producer, with the `own` row of SmemTile::load. `kAligned` rows are whole words.
// `mantissas` is null but for keys.
template <class Stored, bool kAligned, class T, int kRows, int kDim>
void load_scaled(SmemTile<T, kRows, kDim>& tile, ScaledRow own, const PagedView& cache,
                 float* mantissas) {
  using Tile = SmemTile<T, kRows, kDim>;
  using Format = KvFormat<Stored>;
  using Scale = typename Format::Scale;
  constexpr int kBytes = Format::bytes(Tile::kPerChunk), kWords = kBytes / 4;  // of a chunk
  // Chunks in flight. A pass is a block of one row.
  constexpr int kPasses = kRows / 16 * Tile::kBlocks;
  constexpr int kTogether = !kAligned ? 1 : kPasses % 8 == 0 ? 8 : kPasses % 2 == 0 ? 2 : 1;
  const auto chunk_in = [](int pass) { return pass % Tile::kBlocks * 8u + threadIdx.x % 8; };
#pragma unroll 1
  for (unsigned first = 0; first < kPasses; first += kTogether) {
    unsigned words[kTogether][kWords] = {};
    Scale scales[kTogether] = {};
    ScaledRow row;
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      const unsigned pass = first + i, chunk = chunk_in(pass);
      if (kTogether % Tile::kBlocks || i % Tile::kBlocks == 0) {
        row.elements = Tile::from_owner(own.elements, pass / Tile::kBlocks);
        row.scales = Tile::from_owner(own.scales, pass / Tile::kBlocks);
      }
      if (!row.elements || chunk >= Tile::kChunks) continue;
      scales[i] = reinterpret_cast<const Scale*>(row.scales)[Format::scale_index(8 * chunk)];
#pragma unroll
      for (int byte = 0; byte < kBytes; byte += kAligned ? 4 : 1) {
        using Unit = Either<kAligned, unsigned, unsigned char>;
        const char* source =
            row.elements + (chunk * kBytes + byte) * (kAligned ? 1 : cache.element);
        words[i][byte / 4] |= unsigned(*reinterpret_cast<const Unit*>(source)) << byte % 4 * 8;
      }
    }
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      const unsigned pass = first + i, line = threadIdx.x / 8 + pass / Tile::kBlocks * 16;
      if constexpr (kScaling<Stored> == kByToken) {
        float mantissa;
        if (mantissas) scales[i] = split_scale(scales[i], mantissa);
        if (mantissas && chunk_in(pass) == 0) mantissas[line] = mantissa;
      }
      const_cast<uint4&>(tile.at(line, chunk_in(pass))) =
          Format::template dequantize<T>(words[i], scales[i]);
    }
  }
  fence_for_wgmma();
}

}  // namespace stepgraph::prefill
