// From a photo to a model's input, as `data/src/preprocess.rs` does it. A canvas would resize with another filter.

import { pauses } from "./pause.js";
import { decoded } from "./pixels.js";

const sinc = (x) => (x === 0 ? 1 : Math.sin(Math.PI * x) / (Math.PI * x));

/** Each one's reach in pixels, and its weight at a distance within that. */
const FILTERS = {
  bilinear: [1, (x) => 1 - x],
  bicubic: [2, (x) => (x < 1 ? (1.5 * x - 2.5) * x * x + 1 : ((2.5 - 0.5 * x) * x - 4) * x + 2)],
  lanczos: [3, (x) => sinc(x) * sinc(x / 3)],
};

/** Sizes are height, then width. */
export async function prepared(photo, { resize, crop, interpolation, mean, std }) {
  const { pixels, own } = await decoded(photo);
  const resized = resizedSize(resize, own);
  const [height, width] = crop ?? resized;
  const kept = [Math.min(height, resized[0]), Math.min(width, resized[1])];
  const [rows, columns] = [0, 1].map((axis) => taps(own[axis], resized[axis], kept[axis], interpolation));
  const centre = await resampled(pixels, own[1], rows, columns);

  const data = new Float32Array(3 * height * width);
  const [top, left] = [(height - kept[0]) >> 1, (width - kept[1]) >> 1];
  for (let channel = 0; channel < 3; channel++) {
    const plane = data.subarray(channel * height * width, (channel + 1) * height * width);
    const scaled = (sample) => (sample / 255 - mean[channel]) / std[channel];
    plane.fill(scaled(resize.within ? roundedToEven(255 * mean[channel]) : 0));
    for (let row = 0; row < kept[0]; row++) {
      for (let column = 0; column < kept[1]; column++) {
        plane[(top + row) * width + left + column] = scaled(centre[4 * (row * kept[1] + column) + channel]);
      }
    }
  }
  return { data, shape: [1, 3, height, width], dtype: "f32" };
}

function resizedSize({ shorter_side, exact, within, around }, own) {
  if (exact) return exact;
  if (shorter_side) return own.map((length) => Math.floor((shorter_side * length) / Math.min(...own)));
  const ratios = own.map((length, axis) => length / (within ?? around)[axis]);
  const ratio = within ? Math.max(...ratios) : Math.min(...ratios);
  return own.map((length) => Math.max(roundedToEven(length / ratio), 1));
}

function roundedToEven(value) {
  return value % 1 === 0.5 ? 2 * Math.round(value / 2) : Math.round(value);
}

/** For each of the middle `kept` pixels of a resized axis, the first pixel that it is made of, and their weights. */
function taps(own, resized, kept, interpolation) {
  const scale = own / resized;
  return Array.from({ length: kept }, (_, position) => {
    const centre = (roundedToEven((resized - kept) / 2) + position + 0.5) * scale;
    if (interpolation === "nearest") return { first: Math.floor(centre), weights: [1] };
    const [[reach, filter], stretch] = [FILTERS[interpolation], Math.max(scale, 1)];
    const first = Math.max(Math.round(centre - reach * stretch), 0);
    const length = Math.min(Math.round(centre + reach * stretch), own) - first;
    const weights = Array.from({ length }, (_, tap) => filter(Math.abs(first + tap + 0.5 - centre) / stretch));
    const total = weights.reduce((sum, weight) => sum + weight);
    return { first, weights: weights.map((weight) => weight / total) };
  });
}

/** Along the rows and then the columns, with whole values between the two, as Pillow does. */
async function resampled(pixels, width, rows, columns) {
  const [top, bottom] = [rows[0].first, rows.at(-1).first + rows.at(-1).weights.length];
  const [line, pause] = [4 * columns.length, pauses()];
  const narrow = new Uint8ClampedArray((bottom - top) * line);
  for (let row = top; row < bottom; row++) {
    columns.forEach(({ first, weights }, column) =>
      blend(narrow, (row - top) * line + 4 * column, pixels, 4 * (row * width + first), 4, weights),
    );
    await pause();
  }
  const centre = new Uint8ClampedArray(rows.length * line);
  for (const [row, { first, weights }] of rows.entries()) {
    for (let at = 0; at < line; at += 4)
      blend(centre, row * line + at, narrow, (first - top) * line + at, line, weights);
    await pause();
  }
  return centre;
}

function blend(target, place, source, start, stride, weights) {
  for (let channel = 0; channel < 3; channel++) {
    let sum = 0;
    for (let tap = 0; tap < weights.length; tap++) sum += weights[tap] * source[start + tap * stride + channel];
    target[place + channel] = Math.round(sum);
  }
}
