//! The graph as text.

use std::fmt;

use tenure_core::shape::join;

use super::{Graph, NodeId, Op, RegionId, Sized};

impl fmt::Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "%{}", self.0)
    }
}

impl fmt::Display for RegionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "r{}", self.0)
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Op::Input { .. } => write!(f, "input"),
            Op::Weight(_) => write!(f, "weight"),
            Op::State(_) => write!(f, "state"),
            Op::Constant(array) => match array.uniform() {
                Some(value) => write!(f, "constant {value}"),
                None if array.ty().elements() > 8 => {
                    write!(f, "constant [{}, ...]", join(array.scalars().take(8), ", "))
                }
                None => write!(f, "constant [{}]", join(array.scalars(), ", ")),
            },
            Op::Iota(_) => write!(f, "iota"),
            Op::Size(size) => write!(f, "size({size:?})"),
            Op::Below { size, .. } => write!(f, "below({size:?})"),
            Op::Sized(Sized::Reshape(shape)) => write!(f, "reshape{shape:?}"),
            Op::Sized(Sized::Broadcast(shape)) => write!(f, "broadcast{shape:?}"),
            Op::Sized(Sized::Slice { starts, steps, shape }) => {
                write!(f, "slice(starts {starts:?}, steps {steps:?}, sizes {shape:?})")
            }
            Op::Sized(Sized::Pad { before, after }) => write!(f, "pad(before {before:?}, after {after:?})"),
            // The others show no size.
            Op::Sized(sized) => sized.at(&[0; tenure_core::limits::MAX_DIMS]).fmt(f),
            Op::Fold { axis, stride, dilation, .. } => {
                write!(f, "fold(axis {axis}, stride {stride}, dilation {dilation})")
            }
            Op::Map(func) => f.write_str(&format!("{func:?}").to_lowercase()),
            Op::Reshape(shape) => write!(f, "reshape{shape:?}"),
            Op::Permute(order) => write!(f, "permute{order:?}"),
            Op::Broadcast(shape) => write!(f, "broadcast{shape:?}"),
            Op::Slice { starts, steps, shape } => {
                write!(f, "slice(starts {starts:?}, steps {steps:?}, sizes {shape:?})")
            }
            Op::Pad { before, after } => write!(f, "pad(before {before:?}, after {after:?})"),
            Op::Concat { axis } => write!(f, "concat(axis {axis})"),
            Op::Unfold { axis, size, stride, dilation } => {
                write!(f, "unfold(axis {axis}, window {size}, stride {stride}, dilation {dilation})")
            }
            Op::Gather { axis } => write!(f, "gather(axis {axis})"),
            Op::Update { axis } => write!(f, "update(axis {axis})"),
            Op::Scales { bits } => write!(f, "scales({bits} bits)"),
            Op::Codes { bits } => write!(f, "codes({bits} bits)"),
            Op::Reduce { kind, axes } => write!(f, "reduce_{}{axes:?}", format!("{kind:?}").to_lowercase()),
            Op::MatMul => write!(f, "matmul"),
            Op::Conv(conv) => write!(
                f,
                "conv(strides {:?}, dilations {:?}, padding {:?}, groups {})",
                conv.strides, conv.dilations, conv.padding, conv.groups
            ),
            Op::Carry { region, position } => write!(f, "carry({region}.{position})"),
            Op::Final => write!(f, "final"),
            Op::Chunk { axis } => write!(f, "chunk(axis {axis})"),
            Op::Collect { axis } => write!(f, "collect(axis {axis})"),
        }
    }
}

impl Graph {
    /// A node's type, with the formula of each size that varies.
    pub fn describe(&self, id: NodeId) -> String {
        let Some(sizes) = &self[id].varying else { return self[id].ty.to_string() };
        format!("{}[{}]", self[id].ty.dtype, join(sizes.iter().map(|size| size.spell(self.ranges())), " x "))
    }
}

impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.ranges().dims.is_empty() {
            writeln!(f, "for {}", self.ranges())?;
        }
        for (index, region) in self.regions.iter().enumerate() {
            let parent = region.parent.map(|parent| format!(" in {parent}")).unwrap_or_default();
            writeln!(f, "r{index} repeats {} times{parent}", region.count)?;
        }
        for (id, node) in self.nodes() {
            write!(f, "{}{id}: {} = {}", "  ".repeat(self.enclosing(node.region).count()), self.describe(id), node.op)?;
            match node.op {
                Op::Input { position, .. } | Op::Sized(Sized::Input { position, .. }) => {
                    writeln!(f, " {:?}", self.inputs[position].name)?
                }
                Op::Weight(index) | Op::State(index) => writeln!(f, " {:?}", self.parameters[index].name)?,
                _ if node.inputs.is_empty() => writeln!(f)?,
                _ if node.layer.is_empty() => writeln!(f, " {}", join(&node.inputs, " "))?,
                _ => writeln!(f, " {}  # {}", join(&node.inputs, " "), node.layer)?,
            }
        }
        self.outputs.iter().try_for_each(|output| writeln!(f, "output {:?} = {}", output.name, output.node))?;
        self.requirements.iter().try_for_each(|check| writeln!(f, "require {} or {:?}", check.node, check.name))?;
        self.commits.iter().try_for_each(|commit| writeln!(f, "commit {} <- {}", commit.slot, commit.value))
    }
}
