{# Functions that WGSL lacks, or leaves undefined where PyTorch defines them. A shader gets only those that it calls. #}
{% if helpers | select("in", ["is_nan", "maximum", "minimum", "power", "exponential", "sigmoid", "hyperbolic_tangent", "arctangent", "round_to_bf16"]) | list %}

// By its bits, since a driver may assume that x == x.
fn is_nan(x: f32) -> bool {
    return (bitcast<u32>(x) & 0x7fffffffu) > 0x7f800000u;
}
{% endif %}
{% if needs_from_bits %}

// Zero, which no compiler can know.
var<private> unknown_zero: u32;

// With fast math, a compiler that sees an infinity or NaN may drop the comparison or the branch that has it.
fn from_bits(bits: u32) -> f32 {
    return bitcast<f32>(bits | unknown_zero);
}
{% endif %}
{% if helpers | select("in", ["divide", "square_root", "power"]) | list %}

// What a / b - rough is, for an estimate within a few units in its last place. The rest is exact in 32-bit integers,
// where an fma may be two operations. It is zero for numbers at the ends of the range.
fn shortfall(a: f32, b: f32, rough: f32) -> f32 {
    let bits = bitcast<vec3<u32>>(vec3(a, b, rough));
    let exponents = (bits >> vec3(23u)) & vec3(0xffu);
    let digits = (bits & vec3(0x7fffffu)) | vec3(0x800000u);
    let rest = (digits.x << ((exponents.x + 150u - exponents.y - exponents.z) & 31u)) - digits.y * digits.z;
    let is_ordinary = all(exponents - vec3(1u, 1u, 24u) < vec3(254u, 254u, 231u));
    let unit = select(0u, (bits.z & 0x7f800000u) - (23u << 23u), is_ordinary) | (bits.z & 0x80000000u);
    return f32(select(0, bitcast<i32>(rest), is_ordinary)) / f32(digits.y) * bitcast<f32>(unit);
}
{% endif %}
{% if helpers | select("in", ["divide", "power"]) | list %}

// A GPU multiplies by a reciprocal, so a whole quotient may come out just short, and then be rounded down.
fn divide(a: f32, b: f32) -> f32 {
    // The reciprocal of a number above 2^126 would be flushed to zero.
    let scale = select(1.0, 0.25, abs(b) > 8.5e37);
    let rough = a / (b * scale) * scale;
    return rough + shortfall(a, b, rough);
}
{% endif %}
{% if "maximum" in helpers %}

fn maximum(a: f32, b: f32) -> f32 {
    return select(select(max(a, b), b, is_nan(b)), a, is_nan(a));
}
{% endif %}
{% if "minimum" in helpers %}

fn minimum(a: f32, b: f32) -> f32 {
    return select(select(min(a, b), b, is_nan(b)), a, is_nan(a));
}
{% endif %}
{% if "sigmoid" in helpers %}

fn sigmoid(x: f32) -> f32 {
    let small = exp(-abs(x));
    return select(select(1.0, small, x < 0.0) / (1.0 + small), x, is_nan(x));
}
{% endif %}
{% if "exponential" in helpers %}

// Some drivers clamp the operand, which turns NaN into a number.
fn exponential(x: f32) -> f32 {
    return select(exp(x), x, is_nan(x));
}
{% endif %}
{% if "sine" in helpers %}

// The part of a turn that an angle of 2^-9 or more leaves over, in units of 2^-32.
fn phase(size: u32) -> u32 {
    // The binary digits of 1 / (2 pi). Those that give whole turns are shifted out.
    var table = array(0u, 0x28be60dbu, 0x9391054au, 0x7f09d5f4u, 0x7d4d3770u, 0x36d8a566u, 0x4f10e410u);
    let start = max(size >> 23u, 118u) - 118u;
    let words = vec3(table[start / 32u], table[start / 32u + 1u], table[start / 32u + 2u]);
    let window = (words.xy << vec2(start % 32u)) | ((words.yz >> vec2(1u)) >> vec2(31u - start % 32u));
    let digits = (size & 0x7fffffu) | 0x800000u;
    return digits * window.x + u32(f32(digits) * f32(window.y) / 4294967296.0);
}

// The sine of x plus some quarter turns. WGSL's own need only be within 2^-11, and only from -pi to pi.
fn sine(x: f32, quarter_turns: u32) -> f32 {
    let size = bitcast<u32>(x) & 0x7fffffffu;
    let turn = select(phase(size), 0u - phase(size), x < 0.0);
    let is_small = abs(x) < 0.78;
    let quarters = select((turn + 0x20000000u) >> 30u, 0u, is_small);
    let r = select(f32(bitcast<i32>(turn - (quarters << 30u))) * 1.4629180793e-9, x, is_small);
    let s = r * r;
    let odd = r * (1.0 - s / 6.0 * (1.0 - s / 20.0 * (1.0 - s / 42.0 * (1.0 - s / 72.0))));
    let even = 1.0 - s / 2.0 * (1.0 - s / 12.0 * (1.0 - s / 30.0 * (1.0 - s / 56.0)));
    let quadrant = quarters + quarter_turns;
    let result = select(odd, even, (quadrant & 1u) != 0u) * select(1.0, -1.0, (quadrant & 2u) != 0u);
    return bitcast<f32>(select(bitcast<u32>(result), 0x7fc00000u, size >= 0x7f800000u));
}
{% endif %}
{% if "arctangent" in helpers %}

// WGSL's own may be off by 4,096 units in the last place. The series runs around the nearest multiple of 45 degrees.
fn arctangent(x: f32) -> f32 {
    let size = min(abs(x), 1.0e30);
    let eighths = f32(size > 0.41421356) + f32(size > 2.41421356);
    let r = select(select(size, (size - 1.0) / (size + 1.0), eighths == 1.0), -1.0 / max(size, 1.0), eighths == 2.0);
    let s = r * r;
    let tail = 1.0 / 9.0 - s * (1.0 / 11.0 - s * (1.0 / 13.0 - s / 15.0));
    let series = r - r * s * (1.0 / 3.0 - s * (0.2 - s * (1.0 / 7.0 - s * tail)));
    return select(sign(x) * (eighths * 0.78539816 + series), x, is_nan(x));
}
{% endif %}
{% if helpers | select("in", ["square_root", "power"]) | list %}

// WGSL leaves the root of a negative number undefined, and a whole root may come out just short.
fn square_root(x: f32) -> f32 {
    let rough = sqrt(x);
    return select(rough + 0.5 * shortfall(x, rough, rough), from_bits(0x7fc00000u), x < 0.0);
}
{% endif %}
{% if "logarithm" in helpers %}

// WGSL's own need only be within 2^-21 near 1. This one splits off the power of two, and sums the series of atanh.
fn logarithm(x: f32) -> f32 {
    let bits = bitcast<u32>(x);
    let twos = (i32(bits) - 0x3f3504f3) >> 23u;
    let f = bitcast<f32>(bits - (u32(twos) << 23u)) - 1.0;
    let s = f / (f + 2.0);
    let q = s * s;
    let tail = q * (2.0 / 3.0 + q * (0.4 + q * (2.0 / 7.0 + q * (2.0 / 9.0))));
    let result = f32(twos) * 0.693145751953125 + (f - s * (f - tail) + f32(twos) * 1.42860682e-6);
    // Below 2^-126 a device may see zero.
    let tiny = select(from_bits(0xff800000u), log(f32(bits & 0x7fffffu)) - 103.2789299, x > 0.0);
    let outside = select(select(from_bits(0x7fc00000u), x, bits == 0x7f800000u), tiny, bits < 0x800000u || x == 0.0);
    return select(outside, result, bits - 0x800000u < 0x7f000000u);
}
{% endif %}
{% if "hyperbolic_tangent" in helpers %}

// Some drivers' tanh overflows into NaN. Near zero the quotient would cancel, so a series takes over.
fn hyperbolic_tangent(x: f32) -> f32 {
    let small = exp(-2.0 * abs(x));
    let square = x * x;
    let series = x * (1.0 + square * (-1.0 / 3.0 + square * (2.0 / 15.0 - square * (17.0 / 315.0))));
    return select(sign(x) * (1.0 - small) / (1.0 + small), series, abs(x) < 0.2 || is_nan(x));
}
{% endif %}
{% if "erf" in helpers %}

// Abramowitz and Stegun's formula 7.1.26, within 1.5e-7; near zero the Taylor series keeps the relative error small.
fn erf(x: f32) -> f32 {
    let square = x * x;
    let t = 1.0 / (1.0 + 0.3275911 * abs(x));
    let tail = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    let series = 1.1283791671 * x * (1.0 + square * (-1.0 / 3.0 + square * (0.1 - square / 42.0)));
    return select(sign(x) * (1.0 - tail * exp(-square)), series, abs(x) < 0.25);
}
{% endif %}
{% if "power" in helpers %}

// A multiple of one half below 128 is taken by squaring, which is exact wherever the result is. WGSL's pow goes
// through a logarithm, so a result that misses a whole number by no more than that can explain becomes it.
fn positive_power(base: f32, exponent: f32) -> f32 {
    let halves = u32(min(2.0 * abs(exponent), 255.0));
    let square1 = base;
    let product0 = select(1.0, square_root(base), (halves & 1u) != 0u);
{% for bit in range(1, 8) %}
  {% if bit > 1 %}
    let square{{ bit }} = square{{ bit - 1 }} * square{{ bit - 1 }};
  {% endif %}
    let product{{ bit }} = product{{ bit - 1 }} * select(1.0, square{{ bit }}, (halves & {{ 2 ** bit }}u) != 0u);
{% endfor %}
    let rough = pow(base, exponent);
    let is_whole = rough > 1.5 && abs(rough - round(rough)) <= 1.2e-7 * rough * (2.0 + log2(rough));
    let exact = select(product7, divide(1.0, product7), exponent < 0.0);
    return select(select(rough, round(rough), is_whole), exact, f32(halves) == 2.0 * abs(exponent));
}

// WGSL's pow is undefined for a base that is not positive.
fn power(base: f32, exponent: f32) -> f32 {
    let infinity = from_bits(0x7f800000u);
    var size = positive_power(abs(base), exponent);
    size = select(size, select(0.0, infinity, exponent < 0.0), base == 0.0);
    size = select(size, select(infinity, 0.0, exponent < 0.0), abs(base) == infinity);
    size = select(size, 1.0, abs(base) == 1.0);
    let is_odd = fract(exponent * 0.5) == 0.5;
    let has_no_root = base < 0.0 && base != -infinity && floor(exponent) != exponent;
    let signed_size = select(size, -size, is_odd && bitcast<i32>(base) < 0);
    let result = select(signed_size, from_bits(0x7fc00000u), has_no_root || is_nan(base) || is_nan(exponent));
    return select(result, 1.0, exponent == 0.0 || base == 1.0);
}
{% endif %}
{% if "remainder" in helpers %}

// For a < m < 2^24 and b < 2m. The quotient in floats is off by less than 64, so the rest is exact in 32 bits.
fn product_modulo(a: u32, b: u32, m: u32) -> u32 {
    return (a * b - (u32(f32(a) * f32(b) / f32(m)) - 64u) * m) % m;
}

// Exact, on the significands, and without a loop, since some drivers ration iterations.
fn remainder(a: f32, b: f32) -> f32 {
    let sizes = bitcast<vec2<u32>>(vec2(a, b)) & vec2(0x7fffffffu);
    let exponents = max(sizes >> vec2(23u), vec2(1u));
    let digits = sizes - ((exponents - 1u) << vec2(23u));
    let modulus = max(digits.y, 1u);
    let distance = (exponents.x - exponents.y) & 0xffu;
    // Two to that distance, by squaring.
    var shift = (1u << (distance >> 3u)) % modulus;
    shift = product_modulo(shift, shift << ((distance >> 2u) & 1u), modulus);
    shift = product_modulo(shift, shift << ((distance >> 1u) & 1u), modulus);
    shift = product_modulo(shift, shift << (distance & 1u), modulus);
    let rest = f32(product_modulo(digits.x % modulus, shift, modulus)) / 8388608.0 * bitcast<f32>(exponents.y << 23u);
    let size = select(bitcast<u32>(rest), sizes.x, sizes.x < sizes.y);
    let has_none = sizes.x >= 0x7f800000u || sizes.y > 0x7f800000u || sizes.y == 0u;
    return bitcast<f32>(select(size | (bitcast<u32>(a) & 0x80000000u), 0x7fc00000u, has_none));
}
{% endif %}
{% if "round_to_f16" in helpers %}

// To the nearest multiple of f16's spacing at x, halves to even.
fn round_to_f16(x: f32) -> f32 {
    let exponent = clamp(bitcast<u32>(x) & 0x7f800000u, 113u << 23u, 143u << 23u) - (10u << 23u);
    let rounded = round(x * from_bits(0x7f000000u - exponent)) * from_bits(exponent);
    return select(rounded, sign(x) * from_bits(0x7f800000u), abs(rounded) > 65504.0);
}
{% endif %}
{% if "from_wide" in helpers %}

fn from_wide(pairs: vec2<u64>) -> vec4<f32> {
    return bitcast<vec4<f32>>(vec4(u32(pairs.x), u32(pairs.x >> 32u), u32(pairs.y), u32(pairs.y >> 32u)));
}
{% endif %}
{% if "to_wide" in helpers %}

fn to_wide(x: vec4<f32>) -> vec2<u64> {
    let words = vec4<u64>(bitcast<vec4<u32>>(x));
    return words.xz | (words.yw << vec2(32u));
}
{% endif %}
{% if "from_halves" in helpers %}

fn from_halves(words: vec2<u32>) -> vec4<f32> {
    return vec4(unpack2x16float(words.x), unpack2x16float(words.y));
}
{% endif %}
{% if "from_half" in helpers %}

fn from_half(word: u32, position: u32) -> f32 {
    return unpack2x16float(word >> (position % 2u * 16u)).x;
}
{% endif %}
{% if "from_upper_halves" in helpers %}

fn from_upper_halves(words: vec2<u32>) -> vec4<f32> {
    return bitcast<vec4<f32>>((words.xxyy << vec4(16u, 0u, 16u, 0u)) & vec4(0xffff0000u));
}
{% endif %}
{% if "from_upper_half" in helpers %}

fn from_upper_half(word: u32, position: u32) -> f32 {
    return bitcast<f32>((word >> (position % 2u * 16u)) << 16u);
}
{% endif %}
{% if "from_bytes" in helpers %}

// Shifting down from the top keeps the sign.
fn from_bytes(word: i32) -> vec4<i32> {
    return (vec4(word) << vec4(24u, 16u, 8u, 0u)) >> vec4(24u);
}
{% endif %}
{% if "from_byte" in helpers %}

fn from_byte(word: u32, position: u32) -> i32 {
    return bitcast<i32>(word << (24u - position % 4u * 8u)) >> 24u;
}
{% endif %}
{% if "from_nibbles" in helpers %}

fn from_nibbles(word: i32, position: u32) -> vec4<i32> {
    return (vec4(word >> (position % 2u * 16u)) << vec4(28u, 24u, 20u, 16u)) >> vec4(28u);
}
{% endif %}
{% if "from_nibble" in helpers %}

fn from_nibble(word: u32, position: u32) -> i32 {
    return bitcast<i32>(word << (28u - position % 8u * 4u)) >> 28u;
}
{% endif %}
{% if "to_halves" in helpers %}

// Some devices truncate, so this rounds first, to the nearest multiple of f16's spacing. An overflow fails the run,
// and is stored as NaN, so that a step's loss shows it and no weight changes.
fn to_halves(x: vec4<f32>) -> vec2<u32> {
    let sizes = bitcast<vec4<u32>>(x) & vec4(0x7fffffffu);
    let exponents = clamp(sizes & vec4(0x7f800000u), vec4(113u << 23u), vec4(143u << 23u)) - vec4(10u << 23u);
    let rounded = round(x * bitcast<vec4<f32>>(vec4(0x7f000000u) - exponents)) * bitcast<vec4<f32>>(exponents);
    let fits = sizes < vec4(0x477ff000u);
    if any(!fits & (sizes < vec4(0x7f800000u))) {
        atomicStore(&overflow, 1u);
    }
    // WGSL leaves all else undefined, so it is packed as a 2 of its sign, and gets its other bits after that.
    let finite = select(select(vec4(2.0), vec4(-2.0), x < vec4(0.0)), rounded, fits);
    let others = select(select(vec4(0x7e00u), vec4(0x7c00u), sizes == vec4(0x7f800000u)), vec4(0u), fits);
    return vec2(pack2x16float(finite.xy), pack2x16float(finite.zw)) | others.xz | (others.yw << vec2(16u));
}
{% endif %}
{% if "round_to_bf16" in helpers %}

fn round_to_bf16(x: f32) -> f32 {
    let bits = bitcast<u32>(x);
    return select(bitcast<f32>((bits + 0x7fffu + ((bits >> 16u) & 1u)) & 0xffff0000u), x, is_nan(x));
}
{% endif %}
{% if "hash" in helpers %}

// MurmurHash3's finaliser, offset so that zero does not stay zero.
fn mix_bits(x: u32) -> u32 {
    var bits = x + 0x9e3779b9u;
    bits = (bits ^ (bits >> 16u)) * 0x85ebca6bu;
    bits = (bits ^ (bits >> 13u)) * 0xc2b2ae35u;
    return bits ^ (bits >> 16u);
}

fn hash(key: i32, index: i32) -> i32 {
    return i32(mix_bits(mix_bits(u32(key)) ^ u32(index)) >> 1u);
}
{% endif %}
