// Storage types, and vectorised loads and stores. All arithmetic is in fp32.
//
// Channels are padded to a multiple of 8, so a kernel can always move a pack of 8 at once. That is
// one 16-byte access in a 16-bit type.
#pragma once
#include "common/ptx.cuh"

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

using u8 = unsigned char;
struct bf16 { u16 bits; };

DEVICE float low_half(u32 pair) { return __uint_as_float(pair << 16); }
DEVICE float high_half(u32 pair) { return __uint_as_float(pair & 0xFFFF0000); }

DEVICE float load(const float* from) { return *from; }
DEVICE float load(const bf16* from) { return low_half(from->bits); }
DEVICE void store(float* to, float value) { *to = value; }
DEVICE void store(bf16* to, float value) { to->bits = u16(pack_bf16(value, 0)); }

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

DEVICE Pack load_pack(const bf16* from) {
  const uint4 a = *(const uint4*)from;
  return {{low_half(a.x), high_half(a.x), low_half(a.y), high_half(a.y),
           low_half(a.z), high_half(a.z), low_half(a.w), high_half(a.w)}};
}

DEVICE void store_pack(float* to, const Pack& p) {
  ((float4*)to)[0] = make_float4(p[0], p[1], p[2], p[3]);
  ((float4*)to)[1] = make_float4(p[4], p[5], p[6], p[7]);
}

DEVICE void store_pack(bf16* to, const Pack& p) {
  *(uint4*)to = make_uint4(pack_bf16(p[0], p[1]), pack_bf16(p[2], p[3]),
                           pack_bf16(p[4], p[5]), pack_bf16(p[6], p[7]));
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
