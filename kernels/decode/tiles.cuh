// A tile is 16 tokens' keys or values for one head, in shared memory. Each layout says where an
// element lies there (`offset`), and which 16-byte chunks a thread copies from the cache (`copy`).
// A thread's chunks belong to kLookups tokens, and in each they start at `first_chunk`.
#pragma once

#include "../attention/kv_format.cuh"
#include "../common/async_copy.cuh"
#include "plan.cuh"

namespace stepgraph::decode {

template <class Stored, int kElements>
struct TileShape {
  static constexpr int kDim = kElements;
  static constexpr int kPerChunk = 16 / sizeof(Stored);
  static constexpr int kChunks = ceil_div(kDim, kPerChunk);
  // One ldmatrix reads two chunks of every token.
  static constexpr int kPaddedChunks = round_up(kChunks, 2);
  static constexpr int kPaddedDim = kPaddedChunks * kPerChunk;
  // Chunks are swizzled within runs of this many.
  static constexpr int kRun = kPaddedChunks <= 2 ? 2 : kPaddedChunks <= 4 ? 4 : 8;
  static constexpr int kBytes = kTileTokens * round_up(kPaddedChunks, kRun) * 16;
  // Whether a chunk holds several tokens of one element, not several elements of one token.
  static constexpr bool kTransposed = false;
  static constexpr int kChunkTokens = 1;
};

// [token][element], for caches whose elements are adjacent. Adjacent threads copy adjacent chunks.
template <class Stored, int kDim, int kThreads>
struct TokenMajor : TileShape<Stored, kDim> {
  using S = TileShape<Stored, kDim>;
  static constexpr int kLanes = S::kRun * 16 < kThreads ? kThreads / 16 : S::kRun;  // per token
  static constexpr int kLookups = kTileTokens * kLanes / kThreads;

  static int chunk_offset(unsigned token, unsigned chunk) {
    const unsigned swizzled = chunk % S::kRun ^ token * S::kRun / 8 % S::kRun;
    return token * (S::kBytes / kTileTokens) + (chunk / S::kRun * S::kRun + swizzled) * 16;
  }
  static int offset(unsigned token, unsigned element) {
    return chunk_offset(token, element / S::kPerChunk) + element % S::kPerChunk * sizeof(Stored);
  }
  static int token(unsigned thread, int lookup) {
    return thread / kLanes + lookup * (kThreads / kLanes);
  }
  static long long first_chunk(const PagedView&, unsigned thread) { return thread % kLanes * 16; }
  static void copy(char* tile, const char* source, const PagedView&, unsigned thread, int lookup,
                   bool valid) {
#pragma unroll
    for (int base = 0; base < S::kPaddedChunks; base += kLanes) {
      const unsigned chunk = base + thread % kLanes;
      if (chunk >= S::kPaddedChunks) continue;
      constexpr bool kHalfLine = kScaling<Stored> != kByHead && S::kChunks % 8;
      constexpr auto start = kHalfLine ? copy_shared_chunk : copy_chunk;
      start(tile + chunk_offset(token(thread, lookup), chunk), source + 16 * base,
            valid && chunk < S::kChunks);
    }
  }
};

// The same tile, from bytes that are aligned only to words. A warp copies one token at a time.
template <class Stored, int kDim, int kThreads>
struct TokenWords : TokenMajor<Stored, kDim, kThreads> {
  using S = TokenMajor<Stored, kDim, kThreads>;
  static constexpr int kLookups = kTileTokens * 32 / kThreads;

  static int token(unsigned thread, int lookup) { return thread / 32 + lookup * (kThreads / 32); }
  static long long first_chunk(const PagedView&, unsigned thread) { return thread % 32 * 4; }
  static void copy(char* tile, const char* source, const PagedView&, unsigned thread, int lookup,
                   bool valid) {
#pragma unroll
    for (int base = 0; base < S::kPaddedDim; base += 128) {
      const unsigned byte = base + thread % 32 * 4;
      if (byte >= S::kPaddedDim) continue;
      copy_word(tile + S::offset(token(thread, lookup), byte), source + base, valid && byte < kDim);
    }
  }
};

// Latent values: the first columns of a tile of keys.
template <class Keys, class Stored, int kDim>
struct LeadingColumns : TileShape<Stored, kDim> {
  static int chunk_offset(unsigned token, unsigned chunk) {
    return Keys::chunk_offset(token, chunk);
  }
  static int offset(unsigned token, unsigned element) { return Keys::offset(token, element); }
};

// [chunk][token], for the keys of vLLM's classic layout. Adjacent threads copy adjacent tokens.
template <class Stored, int kDim, int kThreads>
struct ChunkMajor : TileShape<Stored, kDim> {
  using S = TileShape<Stored, kDim>;
  static constexpr int kLookups = 1;

  static int chunk_offset(unsigned token, unsigned chunk) {
    return (chunk * kTileTokens + token) * 16;
  }
  static int offset(unsigned token, unsigned element) {
    return chunk_offset(token, element / S::kPerChunk) + element % S::kPerChunk * sizeof(Stored);
  }
  static int token(unsigned thread, int) { return thread % kTileTokens; }
  static long long first_chunk(const PagedView& pages, unsigned thread) {
    return thread / kTileTokens * pages.chunk;
  }
  static void copy(char* tile, const char* source, const PagedView& pages, unsigned thread, int,
                   bool valid) {
#pragma unroll
    for (int base = 0; base < S::kPaddedChunks; base += kThreads / kTileTokens) {
      const unsigned chunk = base + thread / kTileTokens;
      if (chunk >= S::kPaddedChunks) continue;
      copy_chunk(tile + chunk_offset(token(thread, 0), chunk), source + base * pages.chunk,
                 valid && chunk < S::kChunks);
    }
  }
};

// [element][token], for the values of vLLM's classic layout. A chunk can reach past the visible
// tokens, so the MMAs mask these tiles.
template <class Stored, int kDim, int kThreads>
struct ElementMajor : TileShape<Stored, kDim> {
  using S = TileShape<Stored, kDim>;
  static constexpr bool kTransposed = true;
  static constexpr int kChunkTokens = S::kPerChunk;
  static constexpr int kLanes = kTileTokens / kChunkTokens;  // chunks per element
  static constexpr int kLookups = 1;

  static int offset(unsigned token, unsigned element) {
    const unsigned swizzled = token / kChunkTokens ^ element * kLanes / 8 % kLanes;
    return (element * kLanes + swizzled) * 16 + token % kChunkTokens * sizeof(Stored);
  }
  static int token(unsigned thread, int) { return thread % kLanes * kChunkTokens; }
  static long long first_chunk(const PagedView& pages, unsigned thread) {
    return thread / kLanes * pages.element;
  }
  static void copy(char* tile, const char* source, const PagedView& pages, unsigned thread, int,
                   bool valid) {
#pragma unroll
    for (int base = 0; base < kDim; base += kThreads / kLanes) {
      const unsigned element = base + thread / kLanes;
      if (element >= kDim) continue;
      copy_chunk(tile + offset(token(thread, 0), element), source + base * pages.element, valid);
    }
  }
};

}  // namespace stepgraph::decode
