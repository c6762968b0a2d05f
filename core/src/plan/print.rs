//! A plan as text, step by step.

use std::fmt;

use super::{Handover, Plan, Port, Role, Step, TensorId, Transfer};
use crate::shape::join;

impl fmt::Display for TensorId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "t{}", self.0)
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.ranges.dims.is_empty() {
            writeln!(f, "for {}", self.ranges)?;
        }
        for (index, buffer) in self.buffers.iter().enumerate() {
            writeln!(f, "buffer {index}: {:?}, {} bytes", buffer.space, buffer.bytes.0)?;
        }
        for (index, tensor) in self.tensors.iter().enumerate() {
            let (start, span) = (tensor.location.offset.0, tensor.span);
            write!(f, "t{index}: {} {} {:?}", tensor.ty, tensor.role, tensor.name)?;
            write!(f, " in buffer {} at {start}..{}", tensor.location.buffer, start + tensor.bytes.0)?;
            writeln!(f, ", steps {} to {}", span.first, span.last)?;
        }
        let transfers = |f: &mut fmt::Formatter<'_>, verb: &str, ports: &[Port]| {
            ports.iter().try_for_each(|port| writeln!(f, "{verb} {} {:?}", port.tensor, port.name))
        };
        transfers(f, "upload", &self.inputs)?;
        write_steps(f, &self.steps, &self.handovers, "")?;
        transfers(f, "require", &self.requirements)?;
        transfers(f, "download", &self.outputs)
    }
}

fn write_steps(f: &mut fmt::Formatter<'_>, steps: &[Step], handovers: &[Handover], indent: &str) -> fmt::Result {
    for step in steps {
        match step {
            Step::Dispatch(dispatch) => {
                write!(f, "{indent}{}", dispatch.output)?;
                if let Some(slab) = dispatch.slab {
                    write!(
                        f,
                        "[{}..{}{}]",
                        slab.start,
                        slab.start + slab.length,
                        if slab.advances { " onwards" } else { "" }
                    )?;
                }
                write!(f, " = shader {}({})", dispatch.shader, join(&dispatch.reads, ", "))?;
                dispatch.overwrites.iter().try_for_each(|operand| write!(f, " over {operand}"))?;
                for other in &dispatch.others {
                    write!(f, ", and {}", other.tensor)?;
                    other.overwrites.iter().try_for_each(|operand| write!(f, " over {operand}"))?;
                }
                writeln!(f, " {:?}", dispatch.layer)?;
            }
            Step::Transfer(Transfer { from, to, window }) => {
                let onwards = if window.advance.is_some() { " onwards" } else { "" };
                writeln!(f, "{indent}{to} = transfer({from}) at {:?}{onwards}", window.starts)?;
            }
            Step::Repeat { count, body, handovers, .. } => {
                writeln!(f, "{indent}repeat {count} times")?;
                write_steps(f, body, handovers, &format!("{indent}  "))?;
            }
        }
    }
    handovers.iter().try_for_each(|handover| writeln!(f, "{indent}{} becomes {}", handover.next, handover.present))
}
