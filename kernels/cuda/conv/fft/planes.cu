// Transposes between a channels-last tensor and the dense fp32 planes that cuFFT transforms, and
// applies the convolution's padding, stride or dilation on the way.
//
// Layout: the tensor is OUTER x points x CHANNELS, where OUTER counts images, or a filter's input
// channels. The planes are (OUTER x CHANNELS) x the transform's grid. On each axis, the tensor's
// points are evenly spaced in that grid, and the rest of the grid is zero.
// Threads: one for each pack of channels at each point, with the points fastest. That coalesces
// the accesses to the planes, which are the larger side.
// Defines:
//   TENSOR_TYPE                           the tensor's element type
//   OUTER, PADDED_OUTER, CHANNELS         its shape
//   OUTER_STRIDE, POINT_STRIDE            its strides; that of the channels is 1
//   DEPTH_AXIS, HEIGHT_AXIS, WIDTH_AXIS   the template arguments of GridAxis
//   THREADS                               threads in a block
#include "common/numbers.cuh"

// Point i of the tensor's `Count` is at Start + i * Stride in a grid of size `Grid`.
template <int Grid, int Count, int Start, int Stride> struct GridAxis {
  static constexpr int GRID = Grid;
  static constexpr int COUNT = Count;
  static DEVICE int to_grid(int point) { return Start + point * Stride; }
  static DEVICE u32 to_point(int at) { return u32(at - Start) / Stride; }
  static DEVICE bool is_point(int at) {
    return to_point(at) < Count && u32(at - Start) % Stride == 0;
  }
};

using Depth = GridAxis<DEPTH_AXIS>;
using Height = GridAxis<HEIGHT_AXIS>;
using Width = GridAxis<WIDTH_AXIS>;

constexpr int PACKS = ceil_div(CHANNELS, 8);
constexpr int VOLUME = Depth::GRID * Height::GRID * Width::GRID;

// This thread's pack, where the threads cover D x H x W positions.
template <int D, int H, int W> struct ThreadPack {
  const u32 thread = blockIdx.x * THREADS + threadIdx.x;
  const int x = thread % W;
  const int y = thread / W % H;
  const int z = thread / (W * H) % D;
  const int channel = thread / (W * H * D) % PACKS * 8;
  const int outer = thread / (W * H * D * PACKS);

  DEVICE int tensor_offset(int z, int y, int x) const {
    const int point = (z * Height::COUNT + y) * Width::COUNT + x;
    return outer * OUTER_STRIDE + point * POINT_STRIDE + channel;
  }

  DEVICE int plane_offset(int k, int z, int y, int x) const {
    return (outer * CHANNELS + channel + k) * VOLUME + (z * Height::GRID + y) * Width::GRID + x;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS)
to_planes(const TENSOR_TYPE* __restrict__ tensor, float* __restrict__ planes) {
  wait_for_predecessors();
  const ThreadPack<Depth::GRID, Height::GRID, Width::GRID> p;
  if (p.outer >= OUTER) return;
  Pack values = {};
  if (Depth::is_point(p.z) && Height::is_point(p.y) && Width::is_point(p.x)) {
    const int at =
        p.tensor_offset(Depth::to_point(p.z), Height::to_point(p.y), Width::to_point(p.x));
    values = load_pack(tensor + at);
  }
  FOR_PACK(k) {
    if (p.channel + k < CHANNELS) planes[p.plane_offset(k, p.z, p.y, p.x)] = values[k];
  }
}

// Also divides by the volume, since cuFFT's transforms are not normalised.
extern "C" __global__ void __launch_bounds__(THREADS)
from_planes(TENSOR_TYPE* __restrict__ tensor, const float* __restrict__ planes) {
  wait_for_predecessors();
  const ThreadPack<Depth::COUNT, Height::COUNT, Width::COUNT> p;
  if (p.outer >= PADDED_OUTER) return;
  Pack values = {};
  FOR_PACK(k) {
    if (p.outer < OUTER && p.channel + k < CHANNELS) {
      const int at =
          p.plane_offset(k, Depth::to_grid(p.z), Height::to_grid(p.y), Width::to_grid(p.x));
      values[k] = planes[at] * (1.0f / VOLUME);
    }
  }
  store_pack(tensor + p.tensor_offset(p.z, p.y, p.x), values);
}
