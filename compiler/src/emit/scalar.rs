//! The WGSL spelling of values and scalar functions. `helpers` collects what they need from `scalar.wgsl`.

use std::collections::BTreeSet;

use tenure_core::{DType, Scalar};
use tenure_graph::ir::Func;

pub(super) type Helpers = BTreeSet<&'static str>;

pub(super) fn name(dtype: DType) -> &'static str {
    match dtype {
        DType::Bool => "bool",
        _ if dtype.is_float() => "f32",
        _ => "i32",
    }
}

pub(super) fn literal(value: Scalar, dtype: DType, helpers: &mut Helpers) -> String {
    match value {
        Scalar::Int(value) if dtype == DType::Bool => (value != 0).to_string(),
        Scalar::Int(value) => format!("i32({value})"),
        Scalar::Float(value) if value.is_finite() => format!("{value:?}f"),
        Scalar::Float(value) => {
            helpers.insert("from_bits");
            format!("from_bits({:#x}u)", value.to_bits())
        }
    }
}

/// `func` of operands of the type `from`, with a result of the type `to`.
pub(super) fn apply(func: Func, operands: &[String], from: DType, to: DType, helpers: &mut Helpers) -> String {
    let builtin = |function: &str| format!("{function}({})", operands.join(", "));
    let mut helper = |function: &'static str| {
        helpers.insert(function);
        builtin(function)
    };
    let infix = |operator: &str| format!("{} {operator} {}", operands[0], operands[1]);
    let ordered = |operator: &str| match from {
        DType::Bool => format!("i32({}) {operator} i32({})", operands[0], operands[1]),
        _ => infix(operator),
    };
    match func {
        Func::Neg => narrowed(format!("-{}", operands[0]), to),
        Func::Abs => narrowed(builtin("abs"), to),
        Func::Floor => builtin("floor"),
        Func::Ceil => builtin("ceil"),
        Func::Round => builtin("round"),
        Func::Sqrt => helper("square_root"),
        Func::Exp => helper("exponential"),
        Func::Log => helper("logarithm"),
        Func::Sin | Func::Cos => {
            helpers.insert("sine");
            format!("sine({}, {}u)", operands[0], u32::from(func == Func::Cos))
        }
        Func::Atan => helper("arctangent"),
        Func::Tanh => helper("hyperbolic_tangent"),
        Func::Sigmoid => helper("sigmoid"),
        Func::Erf => helper("erf"),
        Func::Add => narrowed(infix("+"), to),
        Func::Sub => narrowed(infix("-"), to),
        Func::Mul => narrowed(infix("*"), to),
        Func::Div if to.is_float() => helper("divide"),
        Func::Div => narrowed(infix("/"), to),
        Func::Rem if to.is_float() => helper("remainder"),
        // Vulkan leaves `%` undefined for negative integers.
        Func::Rem => format!("{0} - {0} / {1} * {1}", operands[0], operands[1]),
        Func::Detach | Func::Slope | Func::Marked(_) => operands[0].clone(),
        Func::Unpack => format!("f32({}) * {}", operands[0], operands[1]),
        Func::BitAnd => infix("&"),
        Func::BitXor => infix("^"),
        Func::Reinterpret => builtin(&format!("bitcast<{}>", name(to))),
        Func::Hash => helper("hash"),
        Func::Pow => helper("power"),
        Func::Max if to == DType::Bool => infix("|"),
        Func::Min if to == DType::Bool => infix("&"),
        Func::Max if to.is_float() => helper("maximum"),
        Func::Min if to.is_float() => helper("minimum"),
        Func::Max => builtin("max"),
        Func::Min => builtin("min"),
        Func::Equal if from.is_float() && operands[0] == operands[1] => {
            helpers.insert("is_nan");
            format!("!is_nan({})", operands[0])
        }
        Func::Equal => infix("=="),
        Func::Less => ordered("<"),
        Func::LessEqual => ordered("<="),
        Func::Select | Func::Mask => format!("select({}, {}, {})", operands[2], operands[1], operands[0]),
        Func::Cast(DType::Bool) if from.is_float() => format!("(bitcast<u32>({}) << 1u) != 0u", operands[0]),
        Func::Cast(DType::F16 | DType::BF16) => {
            let rounding = if to == DType::F16 { "round_to_f16" } else { "round_to_bf16" };
            helpers.insert(rounding);
            format!("{rounding}({})", builtin("f32"))
        }
        Func::Cast(_) => narrowed(builtin(name(to)), to),
    }
}

/// Wraps an `i32` around as the narrower type `to` would.
fn narrowed(value: String, to: DType) -> String {
    match to {
        DType::U8 => format!("({value}) & 0xff"),
        DType::U16 => format!("({value}) & 0xffff"),
        DType::I8 => format!("(({value}) << 24u) >> 24u"),
        DType::I16 => format!("(({value}) << 16u) >> 16u"),
        _ => value,
    }
}
