// Array views as kernel operands. Strides are in bytes and every offset is 64-bit.
#pragma once

namespace stepgraph {

// Element types that are told apart at run time.
enum Kind { kInt32, kUint32, kInt64, kFloat32, kBfloat16, kFloat16 };

// One value per row, head or slot.
struct VectorView {
  const char* data;  // null: every value is `constant`
  long long stride;
  int kind;
  float constant;
};

// [batch, token, head, element]: q, out, lse, new_k and new_v.
struct TensorView {
  char* data;
  long long batch;
  long long token;
  long long head;
  long long element;
};

// Keys or values, in any layout. A head's elements come in chunks of 16 bytes' worth.
struct PagedView {
  char* data;
  long long page;
  long long token;
  long long head;
  long long chunk;
  long long element;
};

// A KV cache's scales, if they are stored by slot. Those of one token and head are adjacent.
struct ScaleView {
  char* data;
  long long page;
  long long token;
  long long head;
};

// Which loader a KV cache takes. Strided ones are loaded an element at a time. The others are in
// whole and aligned chunks: a head's elements side by side, or vLLM's classic layout. With a scale
// after each head, as in vLLM, elements are side by side but aligned only to 32-bit words.
enum KvLayout { kContiguous, kClassic, kStrided, kWords };

constexpr unsigned kAllLanes = 0xffffffff;
constexpr int kMaxInt = 0x7fffffff;

constexpr int ceil_div(int value, int divisor) { return (value + divisor - 1) / divisor; }
constexpr int round_up(int value, int multiple) { return ceil_div(value, multiple) * multiple; }

inline long long load_index(const VectorView& values, long long i) {
  if (!values.data) return static_cast<long long>(values.constant);
  const char* address = values.data + i * values.stride;
  if (values.kind == kInt64) return *reinterpret_cast<const long long*>(address);
  const int word = *reinterpret_cast<const int*>(address);
  return values.kind == kInt32 ? word : static_cast<long long>(static_cast<unsigned>(word));
}

template <class T>
T* locate(const TensorView& rows, int batch, int token, int head, int element = 0) {
  return reinterpret_cast<T*>(rows.data + batch * rows.batch + token * rows.token +
                              head * rows.head + element * rows.element);
}

template <class T>
T* locate(const PagedView& pages, unsigned page, int token, int head, unsigned element = 0) {
  constexpr unsigned kPerChunk = 16 / sizeof(T);
  return reinterpret_cast<T*>(pages.data + page * pages.page + token * pages.token +
                              head * pages.head + element / kPerChunk * pages.chunk +
                              element % kPerChunk * pages.element);
}

inline char* locate(const ScaleView& scales, unsigned page, int token, int head) {
  return scales.data + page * scales.page + token * scales.token + head * scales.head;
}

}  // namespace stepgraph
