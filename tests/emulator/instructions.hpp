// The PTX instructions behind ptx.cuh. Asynchronous ones finish only when a wait forces them;
// until then their destinations in shared memory hold NaN, and a source that changes reads as NaN.
namespace emulator {
using Halves = std::vector<u16>;
using i64 = long long;

float widen(u32 half) { return __uint_as_float(half << 16); }
u32 swizzle(u32 address, u32 row_bytes) { return address ^ (address >> 3 & (row_bytes - 16)); }

Halves unchanged(const Halves& before, Halves after) {
  for (size_t i = 0; i < after.size(); ++i) after[i] |= before[i] == after[i] ? 0 : 0xFFFF;
  return after;
}

// ---- Matrices

void move_matrices(const char* what, u32* registers, const void* row, bool transposed, bool stores = false) {
  check(row, 16, 16, stores, what);
  struct Operands { u16 *halves, *row; } mine{(u16*)registers, (u16*)shared_at(shared_address(row), 16)};
  meet(what, ~0u, mine, [&](auto of) {
    for (int i = 0; i < 32; ++i)
      for (int half = 0; half < 8; ++half) {
        const int r = i / 4, c = i % 4 * 2 + half % 2;
        u16 &held = of(i).halves[half], &shared = of(half / 2 * 8 + (transposed ? c : r)).row[transposed ? r : c];
        stores ? shared = held : held = shared;
      }
  });
}

// One warp's d[16 x n] (+)= a[16 x 16] b[16 x n]; a and b are indexed by k first.
void multiply(const std::array<float*, 32>& d, int n, const float* a, const float* b, bool accumulate) {
  for (int row = 0; row < 16; ++row)
    for (int column = 0; column < n; column += 8) {
      using Four = float __attribute__((vector_size(16), aligned(4)));
      Four sums[2] = {};
      for (int k = 0; k < 16; ++k)
        for (int j = 0; j < 2; ++j) sums[j] += a[16 * k + row] * *(Four*)(b + n * k + column + 4 * j);
      for (int j = 0; j < 8; ++j) {
        float& sum = d[row % 8 * 4 + j / 2][column / 2 + row / 8 * 2 + j % 2];
        sum = sums[j / 4][j % 4] + (accumulate ? sum : 0);
      }
    }
}

// Reads `count` rows or columns of a wgmma operand, from `first` on, with its major index fastest.
Halves read_operand(u64 descriptor, Major major, u32 first, u32 count) {
  const auto field = [&](int bit) { return u32(descriptor >> bit & 0x3FFF) << 4; };
  const u32 start = field(0), leading = field(16), stride = field(32), mode = descriptor >> 62;
  const u32 width = mode ? 256 >> mode : 16;
  if (descriptor & 0x3FFFC000C000C000) fail("a wgmma descriptor has reserved bits or a base offset set");
  if (mode == 1 && stride % 1024) fail("no GPU has run a wgmma whose stride is not a multiple of the swizzle's period");
  Halves halves(16 * count);
  const auto read = [&](int index, u32 offset) {
    memcpy(&halves[index], async_chunk(swizzle(start + offset, width)), 16);
  };
  for (u32 i = 0, mn = first; i < count; i += 8, mn += 8)  // 8 x 8 core matrices, row by row
    for (u32 k = 0; k < 2; ++k)
      for (u32 row = 0; row < 8; ++row) {
        const u32 plain = mn / 8 * stride + k * (mode ? 16 : leading);
        const u32 swizzled_mn = 2 * mn / width * leading + 2 * mn % width + k * stride;
        if (major == Major::K) read(16 * (i + row) + 8 * k, plain + row * width);
        else read((8 * k + row) * count + i, (mode ? swizzled_mn : plain) + row * width);
      }
  return halves;
}

// Gives an operand's values, by k first, when its product is computed.
using Operand = std::function<void(float*)>;

Operand watch(u64 descriptor, Major major, int first, int count) {
  return [=, before = read_operand(descriptor, major, first, count)](float* out) {
    const Halves halves = unchanged(before, read_operand(descriptor, major, first, count));
    for (int k = 0; k < 16; ++k)
      for (int i = 0; i < count; ++i) *out++ = widen(halves[major == Major::K ? 16 * i + k : k * count + i]);
  };
}

Operand watch(const std::array<const u32*, 32>& fragments) {
  return [=](float* out) {
    for (int k = 0; k < 16; ++k)
      for (int row = 0; row < 16; ++row)
        *out++ = widen(fragments[row % 8 * 4 + k % 8 / 2][k / 8 * 2 + row / 8] >> k % 2 * 16);
  };
}

// A is in `registers`, unless that is null.
void start_product(float* d, int n, const u32* registers, u64 a, Major a_major, u64 b, Major b_major) {
  if ((self | 127) >= blockDim.x * blockDim.y * blockDim.z) fail("wgmma in an incomplete warpgroup");
  if (!warps[self / 32].fenced) fail("no wgmma_fence before the first wgmma");
  meet("wgmma", ~0u, std::pair(std::pair(d, registers), std::tuple(n, a, b)), [&](auto of) {
    std::array<float*, 32> sums;
    std::array<const u32*, 32> fragments;
    for (int i = 0; i < 32; ++i) {
      if (of(i).second != of(0).second) fail("the lanes of a wgmma disagree on its operands");
      std::tie(sums[i], fragments[i]) = of(i).first;
    }
    const Operand get_a = registers ? watch(fragments) : watch(a, a_major, self / 32 % 4 * 16, 16);
    warps[self / 32].products.add([=, get_b = watch(b, b_major, 0, n)] {
      float left[16 * 16], right[16 * 256];
      get_a(left), get_b(right), multiply(sums, n, left, right, true);
    });
  });
}

void wait_products(int pending) {
  meet("wgmma_wait", ~0u, 0, [&](auto) { warps[self / 32].products.wait(pending); });
}

// ---- Transaction barriers and TMA

struct Phases {
  int arrivals, pending, bytes, parity;
  std::list<std::function<int()>> loads;  // each lands, then says how many bytes it brought
  void advance() { if (!pending && !bytes) pending = arrivals, parity ^= 1; }
};
std::map<u64*, Phases> phases;

Phases& phases_of(u64* barrier) {
  if (!phases.count(barrier)) fail("a barrier is used before mbarrier_init");
  return signalled = true, phases[barrier];
}

// The words of a TensorMap, innermost axis first. `step` is 0 unless the map is im2col.
struct Map { char* base; i64 rank, sizes[4], strides[3], box[4]; int lower[2], upper[2], step[2]; };
struct Row { u32 shared; char* global; i64 begin, end; };  // 64 elements; [begin, end) exist

std::vector<Row> rows_of(const TensorMap& words, const void* shared, int rank, std::array<i64, 4> at,
                         bool im2col = false, int s = 0, int r = 0) {
  const Map map = __builtin_bit_cast(Map, words);
  const u32 address = shared_address(shared);
  if (map.rank != rank || im2col != (map.step[0] > 0)) fail("the tensor map does not suit this TMA instruction");
  if (address % 128 || at[0] % 8) fail("misaligned TMA: shared address %u, coordinate %lld", address, at[0]);
  const auto in_box = [&](int axis) {
    return at[axis] >= map.lower[axis - 1] && at[axis] < map.sizes[axis] + map.upper[axis - 1];
  };
  if (im2col && (!in_box(1) || !in_box(2) || (s | r) > 255)) fail("im2col starts outside its bounding box");
  std::vector<Row> rows;
  for (i64 i = 0; i < map.box[1] * map.box[2] * map.box[3]; ++i) {
    const i64 in_tile[] = {i % map.box[1], i / map.box[1] % map.box[2], i / map.box[1] / map.box[2]}, tap[] = {s, r, 0};
    Row row{u32(address + 128 * i), map.base + 2 * at[0], max(-at[0], 0), min(map.sizes[0] - at[0], 64)};
    for (int axis = 0; axis < 3; ++axis) {
      const i64 index = at[axis + 1] + (im2col ? tap : in_tile)[axis];
      if (index < 0 || index >= map.sizes[axis + 1]) row.end = 0;
      row.global += index * map.strides[axis];
    }
    rows.push_back(row);
    if (im2col && (at[1] += map.step[0], !in_box(1)))
      if (at[1] = map.lower[0], at[2] += map.step[1]; !in_box(2)) at[2] = map.lower[1], ++at[3];
  }
  return rows;
}

void start_load(u64* barrier, const std::vector<Row>& rows) {
  for (const Row& row : rows)
    for (int i = 0; i < 8; ++i) memset(async_chunk(row.shared + 16 * i), 0xFF, 16);
  phases_of(barrier).loads.push_back([=] {
    for (const Row& row : rows) {
      u16 line[64] = {};
      if (row.begin < row.end) check(row.global + 2 * row.begin, 2, 2, false);
      for (i64 i = row.begin; i < row.end; ++i) line[i] = ((u16*)row.global)[i];
      for (int i = 0; i < 8; ++i) memcpy(shared_at(swizzle(row.shared + 16 * i, 128), 16), line + 8 * i, 16);
      std::fill_n(&last_stores[row.shared / 16], 8, Store{});
    }
    return 128 * rows.size();
  });
}

void wait_copies(int pending) { threads[self].copies.wait(pending); }
}  // namespace emulator
using namespace emulator;

float fp16_to_float(u16 bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float special = fraction ? __builtin_nanf("") : __builtin_inff();
  const float finite = __builtin_ldexpf(fraction + (exponent ? 1024 : 0), max(exponent, 1) - 25);
  return copysignf(exponent == 31 ? special : finite, bits >> 15 ? -1 : 1);
}

u32 emulator::round_to(Format format, float value) {
  const u32 bits = __float_as_uint(value);
  if (value != value) return 0x7FFF;
  if (format == Format::bf16) return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  // The significand is counted in units of the last place. Its leading 1 carries into the exponent.
  const int exponent = max(int(bits >> 23 & 255) - 127, -14);
  const float units = rintf(__builtin_ldexpf(fabsf(value), 10 - exponent));
  return bits >> 31 << 15 | (exponent > 15 ? 0x7C00 : (exponent + 14 << 10) + u32(units));
}

void cp_async(void* destination, const void* source, bool inside, bool enabled) {
  if (!enabled) return;
  if (inside) check(source, 16, 16, false);
  check(destination, 16, 16, true, __builtin_return_address(0));
  memset(shared_at(shared_address(destination), 16), 0xFF, 16);
  threads[self].copies.add([destination, from = inside ? source : nullptr] {
    check(destination, 16, 16, true);
    from ? memcpy(destination, from, 16) : memset(destination, 0, 16);
  });
}
void cp_async_commit() { ++threads[self].copies.group; }

void ldmatrix_x4(u32 (&r)[4], const void* row) { move_matrices("ldmatrix", r, row, false); }
void ldmatrix_x4_trans(u32 (&r)[4], const void* row) { move_matrices("ldmatrix.trans", r, row, true); }
void stmatrix_x4_trans(void* row, const u32 (&r)[4]) { move_matrices("stmatrix.trans", (u32*)r, row, true, true); }

// m16n8k8's fragments are the first half of m16n8k16's.
void emulator::mma(Format format, int depth, float* d, const u32* a, u32 b0, u32 b1) {
  struct Operands { float* d; const u32* a; u32 b[2]; } mine{d, a, {b0, b1}};
  const auto value = [=](u32 half) { return format == Format::bf16 ? widen(half) : fp16_to_float(half); };
  meet("mma", ~0u, mine, [=](auto of) {
    std::array<float*, 32> sums;
    float left[16 * 16] = {}, right[16 * 8] = {};
    for (int i = 0; i < 32; ++i) {
      const Operands& held = of(i);
      sums[i] = held.d;
      for (int j = 0; j < depth / 4; ++j) {
        const int k = j / 2 * 8 + i % 4 * 2 + j % 2, shift = j % 2 * 16;
        for (int low : {0, 1}) left[16 * k + 8 * low + i / 4] = value(held.a[j / 2 * 2 + low] >> shift);
        right[8 * k + i / 4] = value(held.b[j / 2] >> shift);
      }
    }
    multiply(sums, 8, left, right, true);
  });
}

void mbarrier_init(u64* barrier, int arrivals) {
  if (shared_address(barrier) % 8 || arrivals < 1 || arrivals >> 20) fail("mbarrier_init: bad address or count");
  memset(shared_at(shared_address(barrier), 8), 0xFF, 8);
  phases[barrier] = {arrivals, arrivals};
}
void mbarrier_arrive(u64* barrier) { mbarrier_arrive_expect_tx(barrier, 0); }
void mbarrier_arrive_expect_tx(u64* barrier, int bytes) {
  Phases& state = phases_of(barrier);
  if (--state.pending < 0 || (state.bytes += bytes) >= 1 << 20) fail("too many arrivals or bytes on a barrier");
  state.advance();
}
void mbarrier_wait(u64* barrier, int parity) {
  Phases& state = phases_of(barrier);
  wait_until("mbarrier_wait", [&] {
    for (; state.parity == parity && !state.pending && !state.loads.empty(); state.loads.pop_front())
      state.bytes -= state.loads.front()(), state.advance(), signalled = true;
    return state.parity != parity;
  });
}

void tma_load(void* to, const TensorMap& map, u64* barrier, int x, int y, int z) {
  start_load(barrier, rows_of(map, to, 3, {x, y, z}));
}
void tma_load(void* to, const TensorMap& map, u64* barrier, int c, int w, int h, int n) {
  start_load(barrier, rows_of(map, to, 4, {c, w, h, n}));
}
void tma_load_im2col(void* to, const TensorMap& map, u64* barrier, int c, int w, int h, int n, u16 s, u16 r) {
  start_load(barrier, rows_of(map, to, 4, {c, w, h, n}, true, s, r));
}

void fence_async_proxy() { ++threads[self].fences; }
void wgmma_fence() { meet("wgmma_fence", ~0u, 0, [](auto) { warps[self / 32].fenced = true; }); }
void wgmma_commit() { meet("wgmma_commit", ~0u, 0, [](auto) { ++warps[self / 32].products.group; }); }
