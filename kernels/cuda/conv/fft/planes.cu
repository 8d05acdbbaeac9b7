// Moves between a tensor and the dense planes that cuFFT transforms.
//
// Layout: the tensor is OUTERS x points x CHANNELS, with strides OUTER_STRIDE, POINT_STRIDE and 1,
// and stored as STORED_OUTERS x points x PACKS packs. Its points are a lattice in a grid; each axis
// is a Lattice below. The planes are (OUTERS x CHANNELS) x grid, in fp32.
// Threads: one for each pack of channels at each point, points fastest, so that the planes, which
// are the larger side, are read and written in whole lines.
#include "common/numbers.cuh"

template <int Grid, int Count, int Start, int Step> struct Lattice {
  static constexpr int GRID = Grid, COUNT = Count;
  static DEVICE int place(int index) { return Start + index * Step; }
  static DEVICE u32 index(int place) { return u32(place - Start) / Step; }
  static DEVICE bool has(int place) { return index(place) < Count && u32(place - Start) % Step == 0; }
};

using Depth = Lattice<DEPTH_AXIS>;
using Height = Lattice<HEIGHT_AXIS>;
using Width = Lattice<WIDTH_AXIS>;

constexpr int PACKS = ceil_div(CHANNELS, 8), VOLUME = Depth::GRID * Height::GRID * Width::GRID;

template <int D, int H, int W> struct Item {
  const u32 thread = blockIdx.x * THREADS + threadIdx.x;
  const int x = thread % W, y = thread / W % H, z = thread / (W * H) % D;
  const int channel = thread / (W * H * D) % PACKS * 8, outer = thread / (W * H * D * PACKS);

  DEVICE int in_tensor(int z, int y, int x) const {
    return outer * OUTER_STRIDE + ((z * Height::COUNT + y) * Width::COUNT + x) * POINT_STRIDE + channel;
  }
  DEVICE int in_planes(int k, int z, int y, int x) const {
    return (outer * CHANNELS + channel + k) * VOLUME + (z * Height::GRID + y) * Width::GRID + x;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS)
to_planes(const TENSOR_TYPE* __restrict__ tensor, float* __restrict__ planes) {
  const Item<Depth::GRID, Height::GRID, Width::GRID> i;
  if (i.outer >= OUTERS) return;
  Pack values = {};
  if (Depth::has(i.z) && Height::has(i.y) && Width::has(i.x))
    values = load_pack(tensor + i.in_tensor(Depth::index(i.z), Height::index(i.y), Width::index(i.x)));
  FOR_PACK(k) if (i.channel + k < CHANNELS) planes[i.in_planes(k, i.z, i.y, i.x)] = values[k];
}

// Also divides by the volume, which the inverse transform leaves out.
extern "C" __global__ void __launch_bounds__(THREADS)
from_planes(TENSOR_TYPE* __restrict__ tensor, const float* __restrict__ planes) {
  const Item<Depth::COUNT, Height::COUNT, Width::COUNT> i;
  if (i.outer >= STORED_OUTERS) return;
  Pack values = {};
  FOR_PACK(k) if (i.outer < OUTERS && i.channel + k < CHANNELS)
    values[k] = planes[i.in_planes(k, Depth::place(i.z), Height::place(i.y), Width::place(i.x))] * (1.0f / VOLUME);
  store_pack(tensor + i.in_tensor(i.z, i.y, i.x), values);
}
