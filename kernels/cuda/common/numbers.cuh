// Storage types, and vectorised loads and stores. All arithmetic is in fp32.
//
// Channels are padded to a multiple of 8, so a kernel can always move a pack of 8 at once. That is
// one 16-byte access in a 16-bit type.
#pragma once
#include "common/ptx.cuh"

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

using u8 = unsigned char;
using i64 = long long;

template <Format F> struct Half {
  static constexpr Format FORMAT = F;
  static constexpr u32 TWO_ONES = F == Format::bf16 ? 0x3F803F80 : 0x3C003C00;
  u16 bits;

  // The two values in a 32-bit word.
  static DEVICE float low(u32 pair) {
    return F == Format::bf16 ? __uint_as_float(pair << 16) : fp16_to_float(pair);
  }
  static DEVICE float high(u32 pair) {
    return F == Format::bf16 ? __uint_as_float(pair & 0xFFFF0000) : fp16_to_float(pair >> 16);
  }
};

using bf16 = Half<Format::bf16>;
using fp16 = Half<Format::fp16>;

DEVICE float load(const float* from) { return *from; }
DEVICE void store(float* to, float value) { *to = value; }
template <Format F> DEVICE float load(const Half<F>* from) { return Half<F>::low(from->bits); }
template <Format F> DEVICE void store(Half<F>* to, float value) {
  to->bits = u16(round_pair<F>(value, 0));
}

// Two neighbouring elements, in one access.
DEVICE float2 load_pair(const float* from) { return *(const float2*)from; }
DEVICE void store_pair(float* to, float x, float y) { *(float2*)to = make_float2(x, y); }
template <Format F> DEVICE float2 load_pair(const Half<F>* from) {
  const u32 pair = *(const u32*)from;
  return make_float2(Half<F>::low(pair), Half<F>::high(pair));
}
template <Format F> DEVICE void store_pair(Half<F>* to, float x, float y) {
  *(u32*)to = round_pair<F>(x, y);
}

struct Pack {
  float values[8];
  DEVICE float& operator[](int i) { return values[i]; }
  DEVICE float operator[](int i) const { return values[i]; }
};

DEVICE Pack load_pack(const float* from) {
  const float4 a = ((const float4*)from)[0];
  const float4 b = ((const float4*)from)[1];
  return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
}

template <Format F> DEVICE Pack load_pack(const Half<F>* from) {
  using H = Half<F>;
  const uint4 a = *(const uint4*)from;
  return {{H::low(a.x), H::high(a.x), H::low(a.y), H::high(a.y),
           H::low(a.z), H::high(a.z), H::low(a.w), H::high(a.w)}};
}

DEVICE void store_pack(float* to, const Pack& p) {
  ((float4*)to)[0] = make_float4(p[0], p[1], p[2], p[3]);
  ((float4*)to)[1] = make_float4(p[4], p[5], p[6], p[7]);
}

template <Format F> DEVICE void store_pack(Half<F>* to, const Pack& p) {
  *(uint4*)to = make_uint4(round_pair<F>(p[0], p[1]), round_pair<F>(p[2], p[3]),
                           round_pair<F>(p[4], p[5]), round_pair<F>(p[6], p[7]));
}

// The element type of an optional tensor that was not given. It reads as zeros and ignores writes,
// so most kernels need no test for it.
struct Absent {};
template <class T> constexpr bool given = true;
template <> constexpr bool given<Absent> = false;

DEVICE float load(const Absent*) { return 0; }
DEVICE void store(Absent*, float) {}
DEVICE Pack load_pack(const Absent*) { return {}; }
DEVICE void store_pack(Absent*, const Pack&) {}

// Rounds a pack to the pointer's element type: the result is what a store and a load would give.
template <class T> DEVICE Pack as_stored(const T*, const Pack& p) {
  alignas(16) T stored[8];
  store_pack(stored, p);
  return load_pack(stored);
}

#define UNROLLED _Pragma("unroll")
#define FOR_PACK(k) UNROLLED for (int k = 0; k < 8; ++k)

// A pack as it lies in memory. In a 16-bit type it takes half as many registers as its values.
template <class T> struct StoredPack {
  static constexpr int REGISTERS = 2 * sizeof(T);
  uint4 chunks[REGISTERS / 4];

  static DEVICE StoredPack load(const T* from) {
    StoredPack pack;
    UNROLLED for (int i = 0; i < REGISTERS / 4; ++i) pack.chunks[i] = ((const uint4*)from)[i];
    return pack;
  }

  DEVICE Pack values() const { return load_pack((const T*)chunks); }
};

template <> struct StoredPack<Absent> {
  static DEVICE StoredPack load(const Absent*) { return {}; }
  DEVICE Pack values() const { return {}; }
};

// A ReLU's mask: bit k says whether element k is positive.
DEVICE u8 positive_bits(const Pack& values) {
  u32 bits = 0;
  FOR_PACK(k) bits |= u32(values[k] > 0) << k;
  return bits;
}
