// What the passes over a squeeze-and-excitation block's map share; see ops.Activated.
//
// Layout: maps are images x pixels x padded channels. The gate, the pooled map and their gradients
// are images x padded channels.
// Threads: as in per_channel.cuh, within the image that blockIdx.z selects. So a thread holds its
// image's gate in registers too. A kernel that sums has one block for all of an image's pixels.
// Defines:
//   X_TYPE, SCALE_TYPE, SHIFT_TYPE   element types
#pragma once
#include "common/functions.cuh"
#include "common/per_channel.cuh"

#define SOURCE_PARAMETERS \
  u32 pixels, u32 padded_channels, int /* tiles */, u32 /* the same pixels */, \
  const X_TYPE* __restrict__ x, const SCALE_TYPE* __restrict__ scales, \
  const SHIFT_TYPE* __restrict__ shifts

// A thread's channels of its image, with their scale and shift.
struct ImageThread : ChannelThread {
  const u32 image;
  const Pack scale, shift;

  DEVICE ImageThread(u32 image, u32 pixels, u32 padded_channels, const SCALE_TYPE* scales,
                     const SHIFT_TYPE* shifts)
      : ChannelThread{pixels, padded_channels},
        image(image),
        scale(load_pack(scales + channel)),
        shift(load_pack(shifts + channel)) {}

  // Calls visit(offset, a's pack, b's pack) for each of the thread's pixels. An SM has few warps,
  // so the loads of the next UNROLL pixels start before the arithmetic of these.
  template <class A, class B, class Visit>
  DEVICE void for_each_pixel(const A* a, const B* b, Visit visit) const {
    const u32 first = blockIdx.y * blockDim.y + threadIdx.y, stride = gridDim.y * blockDim.y;
    struct {
      StoredPack<A> a[UNROLL];
      StoredPack<B> b[UNROLL];
    } next = {};
    const auto fetch = [&](u32 pixel) {
      FOR_ROWS(u) {
        const u32 at = offset(image * rows + pixel + u * stride);
        if (pixel + u * stride >= rows) continue;
        next.a[u] = StoredPack<A>::load(a + at);
        next.b[u] = StoredPack<B>::load(b + at);
      }
    };
    fetch(first);
    #pragma unroll 1
    for (u32 pixel = first; pixel < rows; pixel += UNROLL * stride) {
      const auto current = next;
      fetch(pixel + UNROLL * stride);
      FOR_ROWS(u) {
        const u32 at = offset(image * rows + pixel + u * stride);
        if (pixel + u * stride >= rows) break;
        visit(at, current.a[u].values(), current.b[u].values());
      }
    }
  }

  // The offset of its pack in a tensor that has a row for each image.
  DEVICE u32 in_gate() const { return offset(image); }

  DEVICE float scaled(float value, int k) const {
    return given<SCALE_TYPE> ? value * scale[k] : value;
  }

  DEVICE float normalised(const Pack& x, int k) const {
    return given<SHIFT_TYPE> ? scaled(x[k], k) + shift[k] : scaled(x[k], k);
  }

  // Adds up `sums` over the block's rows of threads, and stores the totals in `row`.
  template <class T> DEVICE void store_block_sum(T* row, const Pack& sums) const {
    __shared__ float staged[8][THREADS + 4];  // padded as in PartialSums::reduce
    const u32 thread = threadIdx.y * blockDim.x + threadIdx.x;
    FOR_PACK(k) staged[k][thread] = sums[k];
    __syncthreads();
    #pragma unroll 1
    for (u32 in_block = thread; in_block < 8 * block.packs; in_block += block.packs * block.rows) {
      const float total = sum_column(&staged[in_block % 8][in_block / 8], block.rows, block.packs);
      const u32 c = 8 * blockIdx.x * block.packs + in_block;
      if (c < padded_channels) store(row + c, c < channels() ? total : 0);
    }
    __syncthreads();  // the next call reuses `staged`
  }
};

// A pass that does not sum runs in descending order; see FOR_TILES_DESCENDING.
DEVICE u32 descending_image() { return gridDim.z - 1 - blockIdx.z; }
