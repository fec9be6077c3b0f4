// Comes before the source of every stepgraph.Kernel. It offers wait_then_release(), and lets
// static assertions compare the kernel's parameters with the signature given in Python.
#pragma once

#include "pdl.cuh"

struct __half;
struct __nv_bfloat16;
struct __nv_fp8_e4m3;
struct __nv_fp8_e5m2;

namespace cutlass {
struct half_t;
struct bfloat16_t;
struct float_e4m3_t;
struct float_e5m2_t;
}  // namespace cutlass

namespace stepgraph::signature {

// A dtype is NumPy's letter for its kind, and its size. 'B' is bfloat, 'E' e4m3 and 'W' e5m2.
constexpr int dtype(char kind, int bytes) { return 256 * kind + bytes; }

template <class T, class... Others>
constexpr bool kAmong = false;
template <class T, class First, class... Others>
constexpr bool kAmong<T, First, Others...> = kAmong<T, Others...>;
template <class T, class... Others>
constexpr bool kAmong<T, T, Others...> = true;

template <class T>
constexpr int dtype_of() {
  if constexpr (kAmong<T, bool>) return dtype('b', 1);
  if constexpr (kAmong<T, float, double>) return dtype('f', sizeof(T));
  if constexpr (kAmong<T, __half, cutlass::half_t>) return dtype('f', 2);
  if constexpr (kAmong<T, __nv_bfloat16, cutlass::bfloat16_t>) return dtype('B', 2);
  if constexpr (kAmong<T, __nv_fp8_e4m3, cutlass::float_e4m3_t>) return dtype('E', 1);
  if constexpr (kAmong<T, __nv_fp8_e5m2, cutlass::float_e5m2_t>) return dtype('W', 1);
  if constexpr (kAmong<T, char, signed char, short, int, long, long long>) {
    return dtype('i', sizeof(T));
  }
  if constexpr (kAmong<T, unsigned char, unsigned short, unsigned, unsigned long,
                       unsigned long long>) {
    return dtype('u', sizeof(T));
  }
  return 0;
}

struct Parameter {
  int dtype;
  bool is_array;
  bool is_const;
};

template <class T>
constexpr bool accepts(Parameter given, T**) {
  return !given.is_array && given.dtype == dtype_of<T>();
}

template <class T>
struct Pointee {
  static constexpr bool accepts(Parameter given) {
    return !given.is_const && (kAmong<T, void> || given.dtype == dtype_of<T>());
  }
};
template <class T>
struct Pointee<const T> {
  static constexpr bool accepts(Parameter given) { return Pointee<T>::accepts({given.dtype}); }
};
template <class T>
struct Pointee<volatile T> : Pointee<T> {};
template <class T>
struct Pointee<const volatile T> : Pointee<const T> {};

template <class T>
constexpr bool accepts(Parameter given, T***) {
  return given.is_array && Pointee<T>::accepts(given);
}

template <class... Types>
constexpr int stepgraph_count(void (*)(Types...)) {
  return sizeof...(Types);
}

template <class... Types>
constexpr bool stepgraph_accepts(void (*)(Types...), int index, Parameter given) {
  const bool each[] = {accepts(given, static_cast<Types**>(nullptr))..., true};
  return index >= int(sizeof...(Types)) || each[index];
}

}  // namespace stepgraph::signature
