// Gathers, augments and normalises a batch from the stored images. ops.Augment lists the steps.
//
// Layout: `images` is M x STORED_DEPTH x STORED_HEIGHT x STORED_WIDTH x CHANNELS, unpadded.
// y is N x DEPTH x HEIGHT x COLUMNS x PADDED_CHANNELS. For a first layer with few channels, y is
// unfolded along its width (im2col on one axis): each column holds TAPS neighbouring pixels.
// Threads: a block for each TILE_ROWS x TILE_COLUMNS tile of one plane of y. It computes each pixel
// once, into shared memory, where the taps of a column are already contiguous, and then stores
// whole packs. It also blurs its own part of the elastic field, which never reaches global memory.
// Defines:
//   Y_TYPE                                      the element type of y
//   STORED_DEPTH, STORED_HEIGHT, STORED_WIDTH   the size of a stored image
//   DEPTH, HEIGHT, WIDTH                        the size of an augmented image, before unfolding
//   COLUMNS, TAPS, STRIDE, PADDING              the unfolding; without it, WIDTH, 1, 1 and 0
//   TILE_ROWS, TILE_COLUMNS, THREADS            a block's tile and its threads
//   VIEW_TYPE           View or EditedView
//   VIEWS               source images for each output: 2 with mixup or CutMix, otherwise 1
//   FILL                a member of Fill: what lies outside a stored image
//   ELASTIC, RADIUS     whether to distort elastically, and the radius of the field's blur
//   NOISY, NOISE_SALT   whether to add uniform noise, and its hash salt
//   RETOUCH             whether to apply tone curves and sharpening
//   RECOLOUR            whether to apply the colour matrix
#include "common/random.cuh"
#include "common/records.cuh"
#include "input/pixels.cuh"

enum class Fill { reflect, edge, black };

constexpr int PACKS = ceil_div(TAPS * CHANNELS, 8);
constexpr int PADDED_CHANNELS = 8 * PACKS;
constexpr int TILE_WIDTH = (TILE_COLUMNS - 1) * STRIDE + TAPS;  // in pixels, before unfolding
constexpr int TILES_X = ceil_div(COLUMNS, TILE_COLUMNS);
constexpr int TILES_Y = ceil_div(HEIGHT, TILE_ROWS);
constexpr int GROUP = CHANNELS <= 4 ? CHANNELS : 1;  // channels that one thread computes together
constexpr int BLUR_TAPS = 2 * RADIUS + 1;
constexpr int BLUR_ROWS = TILE_ROWS + 2 * RADIUS;

#define FOR_GROUP(c) UNROLLED for (int c = 0; c < GROUP; ++c)
#define BLOCK_STRIDE_LOOP(i, count) for (u32 i = threadIdx.x; i < (count); i += THREADS)

struct Colour {
  float values[GROUP];
  DEVICE float& operator[](int c) { return values[c]; }
};

// An index that is inside the stored image, and its interpolation weight.
struct Texel {
  int index;
  float weight;
};

// Applies the FILL mode to an index along an axis of `Size` pixels.
template <int Size> DEVICE Texel texel(int index, float weight) {
  if (Fill::FILL == Fill::reflect && Size > 1) {
    constexpr int PERIOD = Size > 1 ? 2 * Size - 2 : 1;
    const int phase = u32(max(index, -index)) % PERIOD;
    return {min(phase, PERIOD - phase), weight};
  }
  const bool is_black = Fill::FILL == Fill::black && u32(index) >= Size;
  return {min(max(index, 0), Size - 1), is_black ? 0 : weight};
}

// Samples one group of channels of a stored image: nearest in z, and bilinear in y and x.
struct Sampler {
  const IMAGE_TYPE* image;
  const u8* curves;
  bool has_curves;

  DEVICE Colour sample(float z, float y, float x) const {
    const Texel plane = texel<STORED_DEPTH>(floorf(z + 0.5f), 1);
    const float top = floorf(y);
    const float left = floorf(x);
    Colour colour = {};
    UNROLLED for (int dy = 0; dy < 2; ++dy) {
      UNROLLED for (int dx = 0; dx < 2; ++dx) {
        const Texel row = texel<STORED_HEIGHT>(int(top) + dy, dy ? y - top : 1 - (y - top));
        const Texel column = texel<STORED_WIDTH>(int(left) + dx, dx ? x - left : 1 - (x - left));
        const u32 index = (plane.index * STORED_HEIGHT + row.index) * STORED_WIDTH + column.index;
        const IMAGE_TYPE* pixel = image + index * CHANNELS;
        FOR_GROUP(c) {
          const float value = has_curves ? curves[c * LEVELS + to_level(pixel[c])] : pixel[c];
          colour[c] += plane.weight * row.weight * column.weight * value;
        }
      }
    }
    FOR_GROUP(c) colour[c] = has_curves ? colour[c] * (1.0f / 255) : to_unit(colour[c]);
    return colour;
  }
};

// One row of a 3 x 4 affine matrix, applied to (a, b, c, 1).
DEVICE float affine(const float (&row)[4], float a, float b, float c) {
  return row[0] * a + row[1] * b + row[2] * c + row[3];
}

// The colour at the stored image's coordinates: steps 2 to 4 of ops.Augment.
DEVICE Colour render(const View&, const Sampler& sampler, float z, float y, float x) {
  return sampler.sample(z, y, x);
}

DEVICE Colour render(const EditedView& view, const Sampler& sampler, float z, float y, float x) {
  Colour colour = sampler.sample(z, y, x);
  if (RETOUCH && view.sharpen != 0) {
    Colour blurred = {};
    #pragma unroll 1
    for (int corner = 0; corner < 4; ++corner) {
      Colour diagonal = sampler.sample(z, y + (corner / 2 - 0.5f), x + (corner % 2 - 0.5f));
      FOR_GROUP(c) blurred[c] += 0.25f * diagonal[c];
    }
    FOR_GROUP(c) colour[c] += view.sharpen * (colour[c] - blurred[c]);
  }
  if (RECOLOUR) {
    Colour old = colour;
    FOR_GROUP(c) {
      if constexpr (CHANNELS == 3) {
        // The remainders change nothing here. They keep the compiler from warning of indices out
        // of range when it parses this branch for another number of channels.
        colour[c] = affine(view.colour[c % 3], old[0], old[1 % GROUP], old[2 % GROUP]);
      } else {
        colour[c] = view.colour[0][0] * old[c] + view.colour[0][3];
      }
      if (sizeof(IMAGE_TYPE) < sizeof(float)) colour[c] = fminf(fmaxf(colour[c], 0), 1);
    }
  }
  return colour;
}

DEVICE bool has_curves(const View&) { return false; }
DEVICE bool has_curves(const EditedView& view) { return RETOUCH && view.tone != TONE_NONE; }

DEVICE bool in_box(const View&, int, int) { return false; }
DEVICE bool in_box(const EditedView& view, int row, int column) {
  return row >= view.top && row < view.bottom && column >= view.left && column < view.right;
}

DEVICE float share(const View&) { return 1; }
DEVICE float share(const EditedView& view) { return view.share; }

// The first half of the elastic field's separable blur. Draws uniform noise into `draws` and blurs
// it horizontally into `fields`, which is VIEWS x 2 (y and x) x BLUR_ROWS x TILE_WIDTH.
DEVICE void blur_fields_horizontally(const VIEW_TYPE* views, const float* gaussian, int top,
                                     int left, float* fields, float* draws) {
  constexpr int DRAW_WIDTH = TILE_WIDTH + 2 * RADIUS;
  BLOCK_STRIDE_LOOP(i, VIEWS * 2 * BLUR_ROWS * DRAW_WIDTH) {
    const int field = i / (BLUR_ROWS * DRAW_WIDTH);
    const u32 row = top - RADIUS + i / DRAW_WIDTH % BLUR_ROWS;
    const u32 column = left - RADIUS + i % DRAW_WIDTH;
    const u32 key = derive(views[field / 2].key, field % 2);
    draws[i] = row < HEIGHT && column < WIDTH ? 2 * uniform(key, row * WIDTH + column) - 1 : 0;
  }
  __syncthreads();
  BLOCK_STRIDE_LOOP(i, VIEWS * 2 * BLUR_ROWS * TILE_WIDTH) {
    float sum = 0;
    UNROLLED for (int t = 0; t < BLUR_TAPS; ++t) {
      sum += gaussian[t] * draws[i / TILE_WIDTH * DRAW_WIDTH + i % TILE_WIDTH + t];
    }
    fields[i] = sum;
  }
  __syncthreads();
}

// The second half of the blur, for the one pixel at which `field` points.
DEVICE float blur_vertically(const float* field, const float* gaussian) {
  float sum = 0;
  UNROLLED for (int t = 0; t < BLUR_TAPS; ++t) sum += gaussian[t] * field[t * TILE_WIDTH];
  return sum;
}

// `normalisation` holds each channel's mean and 1 / std.
// Without a bound on the blocks, ptxas saves registers by loading a pixel's texels one at a time.
extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS)
augment(const IMAGE_TYPE* __restrict__ images, const VIEW_TYPE* __restrict__ views,
        const Target* __restrict__ targets, const u8* __restrict__ curves,
        const float* __restrict__ gaussian, const float2* __restrict__ normalisation,
        Y_TYPE* __restrict__ y, float elastic, float noise) {
  wait_for_predecessors();
  constexpr int FIELD_SIZE = BLUR_ROWS * TILE_WIDTH;
  float* const fields = (float*)dynamic_shared();
  // The tile's pixels. Until they are computed, the same memory holds the field's random draws.
  float* const staged = fields + ELASTIC * VIEWS * 2 * FIELD_SIZE;

  const int plane = blockIdx.x / (TILES_Y * TILES_X);
  const int n = plane / DEPTH;
  const int z = plane % DEPTH;
  const int top = blockIdx.x / TILES_X % TILES_Y * TILE_ROWS;
  const int first_column = blockIdx.x % TILES_X * TILE_COLUMNS;
  const int left = first_column * STRIDE - PADDING;
  const u32 noise_key = NOISY ? derive(targets[n].key, NOISE_SALT) : 0;
  if (ELASTIC) blur_fields_horizontally(views + n * VIEWS, gaussian, top, left, fields, staged);

  // Loaded once, since the compiler leaves conditional loads inside the loop.
  float warps[VIEWS][3][4];
  UNROLLED for (int v = 0; v < VIEWS; ++v) {
    const VIEW_TYPE& view = views[n * VIEWS + v];
    UNROLLED for (int i = 0; i < 12; ++i) warps[v][i / 4][i % 4] = view.warp[i / 4][i % 4];
  }

  // Compute the tile's pixels.
  BLOCK_STRIDE_LOOP(i, TILE_ROWS * TILE_WIDTH * (CHANNELS / GROUP)) {
    const u32 pixel = i / (CHANNELS / GROUP);
    const u32 channel = i % (CHANNELS / GROUP) * GROUP;
    const int row = top + pixel / TILE_WIDTH;
    const int column = left + pixel % TILE_WIDTH;
    const bool inside = row < HEIGHT && u32(column) < WIDTH;
    Colour result = {};
    UNROLLED for (int v = 0; v < VIEWS; ++v) {
      const VIEW_TYPE& view = views[n * VIEWS + v];
      // The first view shows outside its box (cutout), and the second inside its own (CutMix).
      if (!inside || in_box(view, row, column) != (v == 1)) continue;

      float source[3];  // (z, y, x) in the stored image
      UNROLLED for (int axis = 0; axis < 3; ++axis) {
        source[axis] = affine(warps[v][axis], z, row, column);
        if (ELASTIC && axis > 0) {
          const float* field = fields + (2 * v + axis - 1) * FIELD_SIZE;
          source[axis] += elastic * blur_vertically(field + pixel, gaussian);
        }
      }
      const u64 start = u64(view.image) * STORED_DEPTH * STORED_HEIGHT * STORED_WIDTH * CHANNELS;
      const Sampler sampler = {images + start + channel,
                               curves + ((n * VIEWS + v) * CHANNELS + channel) * LEVELS,
                               has_curves(view)};
      Colour colour = render(view, sampler, source[0], source[1], source[2]);
      FOR_GROUP(c) {
        const float centred = colour[c] - normalisation[channel + c].x;
        const float value = centred * normalisation[channel + c].y;
        result[c] = v == 0 ? value : result[c] + share(view) * (value - result[c]);
      }
    }
    FOR_GROUP(c) {
      const int element = ((z * HEIGHT + row) * WIDTH + column) * CHANNELS + channel + c;
      if (NOISY && inside) result[c] += noise * (2 * uniform(noise_key, element) - 1);
      staged[i * GROUP + c] = result[c];
    }
  }
  __syncthreads();

  // Unfold the tile, and store it in packs.
  BLOCK_STRIDE_LOOP(i, TILE_ROWS * TILE_COLUMNS * PACKS) {
    const int channel = i % PACKS * 8;
    const int column = i / PACKS % TILE_COLUMNS;
    const int row = i / (PACKS * TILE_COLUMNS);
    if (top + row >= HEIGHT || first_column + column >= COLUMNS) continue;
    const float* taps = staged + (row * TILE_WIDTH + column * STRIDE) * CHANNELS;
    Pack values;
    FOR_PACK(k) values[k] = channel + k < TAPS * CHANNELS ? taps[channel + k] : 0;
    const int pixel = (plane * HEIGHT + top + row) * COLUMNS + first_column + column;
    store_pack(y + pixel * PADDED_CHANNELS + channel, values);
  }
}
