//! Proves a plan's memory right, sharing no code with liveness or packing and trusting none of their lifetimes.
//!
//! It replays the steps and keeps, for each range of bytes, the tensor that was last written there. A write forgets
//! every tensor that it touches; a read must find its own tensor, whole. Repeats and the run itself are replayed
//! twice, since the second time starts from what the first left behind, and all later ones from the same.

use std::collections::BTreeMap;
use std::ops::Range;

use super::transfer::Swept;
use super::{Dispatch, Handover, Plan, Space, Step, TensorId, Transfer, Written};

#[derive(Debug, thiserror::Error)]
#[error("invalid plan: {0}")]
pub struct InvalidPlan(pub String);

impl Plan {
    pub fn check(&self) -> Result<(), InvalidPlan> {
        let mut replay = Replay { plan: self, contents: BTreeMap::new(), downloaded: BTreeMap::new() };
        self.check_bounds().and_then(|()| self.check_range()).and_then(|()| replay.two_runs()).map_err(InvalidPlan)
    }
}

/// A buffer and an offset in it.
type Address = (usize, u64);

struct Occupant {
    tensor: TensorId,
    end: Address,
    /// The positions along the tensor's divided axis that no kernel has written yet.
    missing: Vec<Range<usize>>,
}

struct Replay<'a> {
    plan: &'a Plan,
    contents: BTreeMap<Address, Occupant>,
    /// For each tensor on the host, the windows that its present content has come through.
    downloaded: BTreeMap<TensorId, Vec<Swept>>,
}

impl Replay<'_> {
    fn two_runs(&mut self) -> Result<(), String> {
        let plan = self.plan;
        let handed_over = plan.next_values();
        let is_loaded =
            |id: &TensorId| !matches!(plan.space_of(*id), Space::Arena | Space::Host) && !handed_over.contains(id);
        for id in (0..plan.tensors.len()).map(TensorId).filter(is_loaded) {
            self.write(id)?;
        }
        for _ in 0..2 {
            self.contents.retain(|&(buffer, _), _| plan.buffers[buffer].space != Space::Host);
            for input in &plan.inputs {
                self.check_writable(input.tensor)?;
                self.write(input.tensor)?;
            }
            self.steps(&plan.steps, 0..1)?;
            for port in plan.requirements.iter().chain(&plan.outputs) {
                self.read(port.tensor).map_err(|fault| format!("the download of `{}` {fault}", port.name))?;
            }
            self.hand_over(&plan.handovers)?;
        }
        Ok(())
    }

    /// Replays `steps` once, standing for these `iterations` of the repeat around them.
    fn steps(&mut self, steps: &[Step], iterations: Range<usize>) -> Result<(), String> {
        for step in steps {
            match step {
                Step::Dispatch(dispatch) => {
                    let blame = |fault| format!("the kernel of `{}` {fault}", dispatch.layer);
                    self.dispatch(dispatch, &iterations).map_err(blame)?;
                }
                Step::Transfer(transfer) => {
                    self.transfer(transfer, &iterations).map_err(|fault| format!("a transfer {fault}"))?;
                }
                Step::Repeat { count, body, handovers, .. } => {
                    self.steps(body, 0..1)?;
                    if *count > 1 {
                        self.hand_over(handovers)?;
                        self.steps(body, 1..*count)?;
                    }
                }
            }
        }
        Ok(())
    }

    fn dispatch(&mut self, dispatch: &Dispatch, iterations: &Range<usize>) -> Result<(), String> {
        for &read in &dispatch.reads {
            self.read(read)?;
            self.check_on_device(read)?;
        }
        for (binding, Written { tensor, overwrites }) in dispatch.writes().enumerate() {
            let output = self.range(tensor)?;
            for other in dispatch.bound().skip(binding + 1) {
                let range = self.range(other)?;
                if range.start < output.end && output.start < range.end {
                    let verb = if dispatch.reads.contains(&other) { "reads" } else { "writes" };
                    return Err(format!("writes into `{}` while it {verb} it", self.plan[other].name));
                }
            }
            if let Some(operand) = overwrites {
                self.read(operand)?;
                if self.range(operand)? != output {
                    return Err(format!("works in place on `{}`, which lies elsewhere", self.plan[operand].name));
                }
            }
            self.check_writable(tensor)?;
            self.check_on_device(tensor)?;
        }
        dispatch.others.iter().try_for_each(|other| self.write(other.tensor))?;
        let Some(slab) = dispatch.slab else { return self.write(dispatch.output) };
        let shares = if slab.advances { iterations.clone() } else { 0..1 };
        let written = slab.start + shares.start * slab.length..slab.start + shares.end * slab.length;
        if written.end > slab.total {
            return Err("writes beyond its output".into());
        }
        self.fill(dispatch.output, written, slab.total)
    }

    fn transfer(&mut self, Transfer { from, to, window }: &Transfer, iterations: &Range<usize>) -> Result<(), String> {
        self.read(*from)?;
        self.check_writable(*to)?;
        let (plan, is_upload) = (self.plan, self.plan.space_of(*to).is_on_device());
        let (whole, part) = if is_upload { (&plan[*from].ty, &plan[*to].ty) } else { (&plan[*to].ty, &plan[*from].ty) };
        if plan.space_of(*from).is_on_device() == is_upload {
            return Err("does not go between the host and the device".into());
        }
        if !window.lies_within(&whole.shape, &part.shape, iterations.end - 1) {
            return Err("reaches outside the host's tensor".into());
        }
        let (source, destination) = (plan[*from].encoding, plan[*to].encoding);
        let is_whole = whole == part && source == destination;
        if !(is_whole || source.is_plain() && destination.is_plain()) {
            return Err("moves a part of a tensor in halves".into());
        }
        if !is_whole && plan.space_of(*from) == Space::Streamed {
            return Err("uploads a part of a weight".into());
        }
        if is_upload {
            return self.write(*to);
        }
        // Windows need not be ranges of one axis. Where none overlaps another, their elements can be counted.
        let begun = self.contents.get(&self.range(*to)?.start).filter(|content| content.tensor == *to);
        let done = begun.map_or(0, |content| content.missing.first().map_or(whole.elements(), |gap| gap.start));
        let (swept, earlier) = (window.swept(&part.shape, iterations), self.downloaded.entry(*to).or_default());
        if done == 0 {
            earlier.clear();
        }
        if swept.overlaps_itself() || earlier.iter().any(|other| other.overlaps(&swept)) {
            return Err(format!("writes a part of `{}` twice", plan[*to].name));
        }
        let end = done + swept.elements();
        earlier.push(swept);
        self.fill(*to, done..end, whole.elements())
    }

    /// Writes these of the tensor's `total` positions.
    fn fill(&mut self, tensor: TensorId, written: Range<usize>, total: usize) -> Result<(), String> {
        let begun = self.contents.remove(&self.range(tensor)?.start).filter(|content| content.tensor == tensor);
        let before = begun.map_or_else(|| std::iter::once(0..total).collect(), |content| content.missing);
        let around = |gap: Range<usize>| [gap.start..gap.end.min(written.start), gap.start.max(written.end)..gap.end];
        self.put(tensor, before.into_iter().flat_map(around).filter(|gap| !gap.is_empty()).collect())
    }

    fn hand_over(&mut self, handovers: &[Handover]) -> Result<(), String> {
        for &Handover { next, present } in handovers {
            self.read(next).map_err(|fault| format!("a handover {fault}"))?;
            if self.range(next)? != self.range(present)? {
                return Err(format!("the next value of `{}` is left in another place", self.plan[present].name));
            }
            self.write(present)?;
        }
        Ok(())
    }

    fn range(&self, id: TensorId) -> Result<Range<Address>, String> {
        let tensor = self.plan.tensors.get(id.0).ok_or_else(|| format!("names {id}, which does not exist"))?;
        let (buffer, offset) = (tensor.location.buffer, tensor.location.offset.0);
        Ok((buffer, offset)..(buffer, offset + tensor.bytes.0))
    }

    fn check_writable(&self, id: TensorId) -> Result<(), String> {
        self.range(id)?;
        match self.plan.space_of(id) {
            Space::Weights | Space::Streamed => Err(format!("writes `{}` into the weights", self.plan[id].name)),
            Space::State | Space::Arena | Space::HostState | Space::Host => Ok(()),
        }
    }

    fn check_on_device(&self, id: TensorId) -> Result<(), String> {
        let is_on_device = self.plan.space_of(id).is_on_device();
        is_on_device.then_some(()).ok_or_else(|| format!("binds `{}`, which is on the host", self.plan[id].name))
    }

    fn read(&self, id: TensorId) -> Result<(), String> {
        let found = match self.contents.get(&self.range(id)?.start) {
            Some(content) if content.tensor == id && content.missing.is_empty() => return Ok(()),
            Some(content) if content.tensor == id => "only a part of it".into(),
            Some(content) => format!("`{}`", self.plan[content.tensor].name),
            None => "bytes that were overwritten or never written".into(),
        };
        Err(format!("reads `{}` and finds {found}", self.plan[id].name))
    }

    fn write(&mut self, id: TensorId) -> Result<(), String> {
        self.put(id, Vec::new())
    }

    fn put(&mut self, tensor: TensorId, missing: Vec<Range<usize>>) -> Result<(), String> {
        let Range { start, end } = self.range(tensor)?;
        while let Some((&touched, _)) = self.contents.range(..end).next_back().filter(|(_, other)| other.end > start) {
            self.contents.remove(&touched);
        }
        self.contents.insert(start, Occupant { tensor, end, missing });
        Ok(())
    }
}
