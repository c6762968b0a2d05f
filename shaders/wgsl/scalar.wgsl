{# Functions that WGSL lacks, or leaves undefined where PyTorch defines them. A shader gets only those that it calls. #}
{% if helpers | select("in", ["maximum", "minimum", "power", "exponential", "sigmoid", "hyperbolic_tangent", "arctangent", "round_to_bf16"]) | list %}

// By its bits, since a driver may assume that x == x.
fn is_nan(x: f32) -> bool {
    return (bitcast<u32>(x) & 0x7fffffffu) > 0x7f800000u;
}
{% endif %}
{% if helpers | select("in", ["from_bits", "power", "logarithm", "square_root", "round_to_f16"]) | list %}

// Infinity and NaN may not be constants.
fn from_bits(bits: u32) -> f32 {
    return bitcast<f32>(bits);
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

// The sine of x plus some quarter turns. WGSL's own need only be within 2^-11, and only from -pi to pi.
fn sine(x: f32, quarter_turns: i32) -> f32 {
    let turns = round(x * 0.6366197724);
    // Pi / 2 in parts short enough for their products to be exact.
    let r = x - turns * 1.5703125 - turns * 4.837512969970703e-4 - turns * 7.549789954891882e-8;
    let s = r * r;
    let odd = r * (1.0 - s / 6.0 * (1.0 - s / 20.0 * (1.0 - s / 42.0 * (1.0 - s / 72.0))));
    let even = 1.0 - s / 2.0 * (1.0 - s / 12.0 * (1.0 - s / 30.0 * (1.0 - s / 56.0)));
    let quadrant = i32(turns) + quarter_turns;
    let near = select(odd, even, (quadrant & 1) != 0) * select(1.0, -1.0, (quadrant & 2) != 0);
    return select(near, select(sin(x), cos(x), quarter_turns != 0), abs(x) > 1.0e5);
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
{% if "square_root" in helpers %}

// WGSL leaves the root of a negative number undefined.
fn square_root(x: f32) -> f32 {
    return select(sqrt(x), from_bits(0x7fc00000u), x < 0.0);
}
{% endif %}
{% if "logarithm" in helpers %}

fn logarithm(x: f32) -> f32 {
    let outside = from_bits(select(0x7fc00000u, 0xff800000u, x == 0.0));
    return select(select(outside, log(x), x > 0.0), x, bitcast<u32>(x) == 0x7f800000u);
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

// WGSL's pow is undefined for a base that is not positive.
fn power(base: f32, exponent: f32) -> f32 {
    let infinity = from_bits(0x7f800000u);
    var size = pow(abs(base), exponent);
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

// The quotient may round up to the next whole number, which would give the remainder the wrong sign.
fn remainder(a: f32, b: f32) -> f32 {
    let rest = abs(a) - floor(abs(a) / abs(b)) * abs(b);
    let corrected = select(select(rest, rest + abs(b), rest < 0.0), rest - abs(b), rest >= abs(b));
    return select(sign(a) * corrected, a, abs(a) < abs(b));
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
{% if "to_halves" in helpers %}

// WGSL leaves an overflow undefined. Here it becomes a 2 of its sign, and with all bits of its exponent an infinity.
fn to_halves(x: vec4<f32>) -> vec2<u32> {
    let overflows = abs(x) > vec4(65504.0);
    let finite = select(x, 2.0 * sign(x), overflows);
    let exponents = select(vec4(0u), vec4(0x7c00u, 0x7c000000u, 0x7c00u, 0x7c000000u), overflows);
    return vec2(pack2x16float(finite.xy), pack2x16float(finite.zw)) | exponents.xz | exponents.yw;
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
