// The records that the host sends with each step. kernels/records.py describes their fields.
#pragma once
#include "common/ptx.cuh"

struct Step {
  int live, slot, batch;
  float keep, average;
};

struct Rate {
  float rate, momentum, bias_correction1, bias_correction2;
  int renormalize;
};

struct LossScale {
  float scale;
  int good_steps, bad_steps, skipped_steps;
};

// The pointer is null where the loss is not scaled.
DEVICE float scale_of(const LossScale* state) { return state ? state->scale : 1; }
DEVICE bool step_is_skipped(const LossScale* state) { return state && state->bad_steps > 0; }

struct Target {
  int labels[2];
  float weights[2];
  u32 key;
};

enum Tone { TONE_NONE, TONE_STRETCH, TONE_EQUALIZE, TONE_POSTERIZE, TONE_SOLARIZE };

struct View {
  int image;
  u32 key;
  float warp[3][4];
};

struct EditedView : View {
  float colour[3][4];
  int tone, tone_level;
  float sharpen, share;
  int top, bottom, left, right;
};
