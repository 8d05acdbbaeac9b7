// Makes a batch from stored images, as ops.Augment describes.
//
// Layout: images are M x STORED_DEPTH x STORED_HEIGHT x STORED_WIDTH x CHANNELS, unpadded; y is
// N x DEPTH x HEIGHT x COLUMNS x PADDED, unfolded from images WIDTH wide. Without unfolding
// there is one tap.
// Threads: a block for each tile of TILE_ROWS x TILE_COLUMNS of one plane of y. It makes each pixel
// once, in shared memory, where a column's taps already lie side by side, and then writes packs.
// It also blurs its own part of the elastic field, so no field ever reaches device memory.
#include "input/levels.cuh"
#include "common/random.cuh"
#include "common/records.cuh"

enum class Fill { reflect, edge, black };

constexpr int PACKS = ceil_div(TAPS * CHANNELS, 8), PADDED = 8 * PACKS;
constexpr int SPAN = (TILE_COLUMNS - 1) * STRIDE + TAPS;  // the pixels behind a row of a tile
constexpr int TILES_ACROSS = ceil_div(COLUMNS, TILE_COLUMNS), TILES_DOWN = ceil_div(HEIGHT, TILE_ROWS);
constexpr int GROUP = CHANNELS <= 4 ? CHANNELS : 1;  // the channels that a thread makes together
constexpr int BLUR_TAPS = 2 * RADIUS + 1, BLUR_ROWS = TILE_ROWS + 2 * RADIUS;

struct Colour {
  float values[GROUP];
  DEVICE float& operator[](int c) { return values[c]; }
};
#define FOR_GROUP(c) UNROLLED for (int c = 0; c < GROUP; ++c)
#define FOR_BLOCK(i, count) for (u32 i = threadIdx.x; i < (count); i += THREADS)

// A stored index that is safe to read, and the share that it has in a sample.
struct Neighbour { int at; float share; };

template <int Size> DEVICE Neighbour neighbour(int at, float share) {
  if (Fill::FILL == Fill::reflect && Size > 1) {
    constexpr int PERIOD = Size > 1 ? 2 * Size - 2 : 1;
    const int phase = u32(max(at, -at)) % PERIOD;
    return {min(phase, PERIOD - phase), share};
  }
  return {min(max(at, 0), Size - 1), Fill::FILL == Fill::black && u32(at) >= Size ? 0 : share};
}

// One group of channels of one view's stored image.
struct Source {
  const IMAGE_TYPE* image;
  const u8* curves;
  bool toned;

  DEVICE Colour sample(float z, float y, float x) const {
    const Neighbour plane = neighbour<STORED_DEPTH>(floorf(z + 0.5f), 1);
    const float top = floorf(y), left = floorf(x);
    Colour colour = {};
    UNROLLED for (int down = 0; down < 2; ++down) UNROLLED for (int right = 0; right < 2; ++right) {
      const Neighbour row = neighbour<STORED_HEIGHT>(int(top) + down, down ? y - top : 1 - (y - top));
      const Neighbour column = neighbour<STORED_WIDTH>(int(left) + right, right ? x - left : 1 - (x - left));
      const IMAGE_TYPE* pixel = image + ((plane.at * STORED_HEIGHT + row.at) * STORED_WIDTH + column.at) * CHANNELS;
      FOR_GROUP(c) {
        const float value = toned ? curves[c * LEVELS + level_of(pixel[c])] * (1.0f / 255) : fraction_of(pixel[c]);
        colour[c] += plane.share * row.share * column.share * value;
      }
    }
    return colour;
  }
};

DEVICE float affine(const float (&row)[4], float a, float b, float c) {
  return row[0] * a + row[1] * b + row[2] * c + row[3];
}

// Steps 2 to 4, at stored coordinates.
DEVICE Colour render(const View& view, const Source& source, float z, float y, float x) {
  Colour colour = source.sample(z, y, x);
  if (RETOUCH && view.sharpen != 0) {
    Colour blur = {};
#pragma unroll 1
    for (int corner = 0; corner < 4; ++corner) {
      Colour near = source.sample(z, y + (corner / 2 - 0.5f), x + (corner % 2 - 0.5f));
      FOR_GROUP(c) blur[c] += 0.25f * near[c];
    }
    FOR_GROUP(c) colour[c] += view.sharpen * (colour[c] - blur[c]);
  }
  if (RECOLOUR) {
    Colour old = colour;
    FOR_GROUP(c) {
      if constexpr (CHANNELS == 3) colour[c] = affine(view.colour[c % 3], old[0], old[1 % GROUP], old[2 % GROUP]);
      else colour[c] = view.colour[0][0] * old[c] + view.colour[0][3];
      if (sizeof(IMAGE_TYPE) < sizeof(float)) colour[c] = fminf(fmaxf(colour[c], 0), 1);
    }
  }
  return colour;
}

// Leaves two fields for each view, VIEWS x 2 x BLUR_ROWS x SPAN, blurred along rows only.
DEVICE void start_fields(const View* views, const float* bell, int top, int left, float* fields, float* draws) {
  constexpr int DRAWN = SPAN + 2 * RADIUS;
  FOR_BLOCK(i, VIEWS * 2 * BLUR_ROWS * DRAWN) {
    const int field = i / (BLUR_ROWS * DRAWN);
    const u32 row = top - RADIUS + i / DRAWN % BLUR_ROWS, column = left - RADIUS + i % DRAWN;
    const u32 key = derive(views[field / 2].key, field % 2);
    draws[i] = row < HEIGHT && column < WIDTH ? 2 * uniform(key, row * WIDTH + column) - 1 : 0;
  }
  __syncthreads();
  FOR_BLOCK(i, VIEWS * 2 * BLUR_ROWS * SPAN) {
    float sum = 0;
    UNROLLED for (int t = 0; t < BLUR_TAPS; ++t) sum += bell[t] * draws[i / SPAN * DRAWN + i % SPAN + t];
    fields[i] = sum;
  }
  __syncthreads();
}

DEVICE float finish_field(const float* field, const float* bell) {
  float sum = 0;
  UNROLLED for (int t = 0; t < BLUR_TAPS; ++t) sum += bell[t] * field[t * SPAN];
  return sum;
}

// `bell` is the Gaussian; `normal` holds each channel's mean and 1 / std.
extern "C" __global__ void __launch_bounds__(THREADS)
augment(const IMAGE_TYPE* __restrict__ images, const View* __restrict__ views,
        const Target* __restrict__ targets, const u8* __restrict__ curves,
        const float* __restrict__ bell, const float2* __restrict__ normal, Y_TYPE* __restrict__ y,
        float elastic, float noise) {
  float* const fields = (float*)dynamic_shared();
  float* const stage = fields + ELASTIC * VIEWS * 2 * BLUR_ROWS * SPAN;  // the draws go here first
  const int plane = blockIdx.x / (TILES_DOWN * TILES_ACROSS), n = plane / DEPTH, z = plane % DEPTH;
  const int top = blockIdx.x / TILES_ACROSS % TILES_DOWN * TILE_ROWS;
  const int first_column = blockIdx.x % TILES_ACROSS * TILE_COLUMNS, left = first_column * STRIDE - PADDING;
  const u32 noise_key = NOISY ? derive(targets[n].key, NOISE_SALT) : 0;
  if (ELASTIC) start_fields(views + n * VIEWS, bell, top, left, fields, stage);

  FOR_BLOCK(i, TILE_ROWS * SPAN * (CHANNELS / GROUP)) {
    const u32 pixel = i / (CHANNELS / GROUP), channel = i % (CHANNELS / GROUP) * GROUP;
    const int row = top + pixel / SPAN, column = left + pixel % SPAN;
    const bool inside = row < HEIGHT && u32(column) < WIDTH;
    Colour result = {};
    UNROLLED for (int v = 0; v < VIEWS; ++v) {
      const View& view = views[n * VIEWS + v];
      const bool boxed = row >= view.top && row < view.bottom && column >= view.left && column < view.right;
      if (!inside || boxed != (v == 1)) continue;
      float at[3];
      UNROLLED for (int axis = 0; axis < 3; ++axis) {
        at[axis] = affine(view.warp[axis], z, row, column);
        if (ELASTIC && axis > 0)
          at[axis] += elastic * finish_field(fields + (2 * v + axis - 1) * BLUR_ROWS * SPAN + pixel, bell);
      }
      const Source source = {
          images + u64(view.image) * STORED_DEPTH * STORED_HEIGHT * STORED_WIDTH * CHANNELS + channel,
          curves + ((n * VIEWS + v) * CHANNELS + channel) * LEVELS, RETOUCH && view.tone != TONE_NONE};
      Colour colour = render(view, source, at[0], at[1], at[2]);
      FOR_GROUP(c) {
        const float value = (colour[c] - normal[channel + c].x) * normal[channel + c].y;
        result[c] = v == 0 ? value : result[c] + view.share * (value - result[c]);
      }
    }
    FOR_GROUP(c) {
      const int element = ((z * HEIGHT + row) * WIDTH + column) * CHANNELS + channel + c;
      if (NOISY && inside) result[c] += noise * (2 * uniform(noise_key, element) - 1);
      stage[i * GROUP + c] = result[c];
    }
  }
  __syncthreads();

  FOR_BLOCK(i, TILE_ROWS * TILE_COLUMNS * PACKS) {
    const int channel = i % PACKS * 8, column = i / PACKS % TILE_COLUMNS, row = i / (PACKS * TILE_COLUMNS);
    if (top + row >= HEIGHT || first_column + column >= COLUMNS) continue;
    const float* taps = stage + (row * SPAN + column * STRIDE) * CHANNELS;
    Pack values;
    FOR_PACK(k) values[k] = channel + k < TAPS * CHANNELS ? taps[channel + k] : 0;
    store_pack(y + ((plane * HEIGHT + top + row) * COLUMNS + first_column + column) * PADDED + channel, values);
  }
}
