// A photo's pixels, from the browser's decoders.

import { TenureError } from "./error.js";
import { pauses } from "./pause.js";

const BAND_ROWS = 128;

/** Upright as the browser shows it, in RGBA, with the values that the file has. `own` is its height and width. */
export async function decoded(photo) {
  let bitmap, opaque;
  try {
    bitmap = await createImageBitmap(photo, { colorSpaceConversion: "none", premultiplyAlpha: "none" });
    const own = [bitmap.height, bitmap.width];
    const pixels = await drawn(bitmap, own);
    if (isOpaque(pixels)) return { pixels, own };
    // A canvas loses the colours of what is transparent, and Pillow keeps them.
    opaque = await withoutAlpha(bitmap);
    return { pixels: await drawn(opaque, own), own };
  } catch (cause) {
    const fault =
      photo instanceof Blob
        ? "it is damaged, cut short or of a kind that this browser cannot decode; give a JPEG, PNG or WebP file"
        : `give a File, or an image that has loaded from this origin or with \`crossOrigin\` (${cause.message})`;
    throw new TenureError("input", `cannot read ${photo?.name || "the photo"}: ${fault}`, { cause });
  } finally {
    opaque?.close();
    bitmap?.close();
  }
}

async function drawn(image, [height, width]) {
  const canvas = new OffscreenCanvas(width, BAND_ROWS).getContext("2d", { willReadFrequently: true });
  canvas.globalCompositeOperation = "copy";
  const [pixels, pause] = [new Uint8Array(4 * width * height), pauses()];
  for (let top = 0; top < height; top += BAND_ROWS) {
    canvas.drawImage(image, 0, -top);
    pixels.set(canvas.getImageData(0, 0, width, Math.min(BAND_ROWS, height - top)).data, 4 * width * top);
    await pause();
  }
  return pixels;
}

function isOpaque(pixels) {
  for (let at = 3; at < pixels.length; at += 4) if (pixels[at] < 255) return false;
  return true;
}

async function withoutAlpha(bitmap) {
  const frame = new VideoFrame(bitmap, { timestamp: 0 });
  const { format, codedWidth, codedHeight, rotation, flip } = frame;
  const values = new Uint8Array(frame.allocationSize());
  // Its format is RGBA or BGRA. Asking for one of them would lose the colours too.
  await frame.copyTo(values).finally(() => frame.close());
  for (let at = 3; at < values.length; at += 4) values[at] = 255;
  return new VideoFrame(values, { timestamp: 0, format, codedWidth, codedHeight, rotation, flip });
}
