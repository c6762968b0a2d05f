//! What the map, the table and the search work on: every tensor, step and layer.

use std::collections::HashMap;

use serde::Serialize;

use crate::Plan;
use crate::plan::{Event, Space, TensorId, Timeline};
use crate::view::answer::kind;
use crate::view::layers::{Layer, Layers, shown};

#[derive(Serialize)]
pub struct Explorer<'a> {
    /// The bytes of the arena's buffers, which are drawn one above the other.
    arena: u64,
    peak: usize,
    layers: Vec<Layer>,
    tensors: Vec<Tensor>,
    /// A tensor, the first step in which it holds its bytes, and the first in which it no longer does.
    tenures: Vec<[usize; 3]>,
    steps: Vec<Step>,
    shaders: &'a [String],
}

#[derive(Serialize)]
struct Tensor {
    name: String,
    layer: usize,
    kind: &'static str,
    home: &'static str,
    r#type: String,
    bytes: u64,
    buffer: usize,
    offset: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    address: Option<u64>,
}

#[derive(Serialize)]
struct Step {
    name: String,
    layer: usize,
    reads: Vec<usize>,
    writes: Vec<usize>,
    live: u64,
    times: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    shader: Option<usize>,
    /// The bytes that it moves each time, to the device or, if negative, to the host.
    #[serde(skip_serializing_if = "Option::is_none")]
    moves: Option<i128>,
}

impl<'a> Explorer<'a> {
    pub fn new(plan: &'a Plan, timeline: &Timeline<'_>) -> Self {
        let layers = Layers::new(plan, timeline);
        // To a user, a slot and its next value are one tensor.
        let slots = HashMap::<_, _>::from_iter(plan.handovers.iter().map(|it| (it.next, it.present)));
        let slot_of = |id: &TensorId| slots.get(id).filter(|_| plan.space_of(*id) != Space::Arena).unwrap_or(id).0;
        let listed = Vec::from_iter((0..plan.tensors.len()).filter(|&id| slot_of(&TensorId(id)) == id));
        let position = |id: &TensorId| listed.partition_point(|&it| it < slot_of(id));

        let step = |(event, &layer): (&Event<'_>, &usize)| Step {
            name: shown(&event.name),
            layer,
            reads: event.reads.iter().map(position).collect(),
            writes: event.writes.iter().map(position).collect(),
            live: event.live_bytes.0,
            times: event.dispatch.map(|it| it.1).or(event.transfer.map(|it| it.1)).unwrap_or(1),
            shader: event.dispatch.map(|(dispatch, _)| dispatch.shader),
            moves: event.transfer.map(|(transfer, _)| {
                let bytes = i128::from(plan.bytes_copied_by(transfer).0);
                if plan.space_of(transfer.to).is_on_device() { bytes } else { -bytes }
            }),
        };
        Self {
            arena: plan.bytes_in(Space::Arena).0,
            peak: timeline.peak(),
            tensors: listed.iter().map(|&id| Tensor::new(plan, TensorId(id), layers.of_tensor[id])).collect(),
            tenures: timeline.tenures.iter().map(|it| [position(&it.tensor), it.steps.start, it.steps.end]).collect(),
            steps: timeline.events.iter().zip(&layers.of_step).map(step).collect(),
            layers: layers.rows,
            shaders: &plan.shaders,
        }
    }
}

impl Tensor {
    fn new(plan: &Plan, id: TensorId, layer: usize) -> Self {
        let (tensor, space, location) = (&plan[id], plan.space_of(id), plan[id].location);
        let below = plan.buffers[..location.buffer].iter().filter(|buffer| buffer.space == Space::Arena);
        Self {
            name: shown(&tensor.name),
            layer,
            kind: kind(tensor.role, space),
            home: match space {
                Space::Arena => "arena",
                Space::Weights | Space::State => "resident",
                Space::Streamed | Space::HostState | Space::Host => "host",
            },
            r#type: tensor.ty.to_string(),
            bytes: tensor.bytes.0,
            buffer: location.buffer,
            offset: location.offset.0,
            address: (space == Space::Arena).then(|| location.offset.0 + below.map(|it| it.bytes.0).sum::<u64>()),
        }
    }
}
