//! How inputs and outputs cross between the host and the device.
//!
//! Usually they lie in the arena, and move whole before and after the steps. One that stays on the host moves by
//! steps of its own: each slice or chunk of an input is uploaded where it is read, and each part of an output is
//! downloaded where it is computed.

use tenure_core::plan::{Port, Role, Window};
use tenure_core::{Bytes, Type};
use tenure_graph::ir::{Graph, Named, NodeId, Op, RegionId};

use super::fused::Kernel;
use super::registry::{Key, Registry};

pub(crate) struct Ports {
    /// For each node, whether the host gets its elements, so that it is stored row-major.
    pub is_handed_over: Vec<bool>,
    /// For each node that is a window of an input on the host: that input, and where.
    windows: Vec<Option<(NodeId, Window)>>,
    /// For each node, whether it only joins the parts of outputs on the host.
    pub is_joined_on_host: Vec<bool>,
    /// The bytes above which a port stays on the host.
    largest: Bytes,
    downloads: Vec<Download>,
}

struct Download {
    part: NodeId,
    output: usize,
    window: Window,
    region: Option<RegionId>,
}

impl Ports {
    /// Inputs and outputs of more than `largest` bytes stay on the host.
    pub fn new(graph: &Graph, largest: Bytes) -> Self {
        let none = vec![false; graph.nodes.len()];
        let mut ports = Self {
            is_handed_over: none.clone(),
            windows: Vec::new(),
            is_joined_on_host: none,
            largest,
            downloads: Vec::new(),
        };
        for (id, _) in graph.nodes() {
            ports.windows.push(ports.window(graph, id));
        }
        ports.find_joins(graph);
        for (output, Named { node, .. }) in graph.outputs.iter().enumerate() {
            if ports.stays_on_host(&graph[*node].ty) {
                let window = Window::at_origin(graph[*node].ty.shape.len());
                ports.add_downloads(graph, Download { part: *node, output, window, region: None });
            } else {
                ports.is_handed_over[node.0] = true;
            }
        }
        graph.requirements.iter().for_each(|requirement| ports.is_handed_over[requirement.node.0] = true);
        ports
    }

    /// Whether the node's elements are on the device without a kernel, or never there.
    pub(super) fn needs_no_kernel(&self, graph: &Graph, id: NodeId) -> bool {
        matches!(graph[id].op, Op::Input { .. } | Op::State(_))
            || graph.slot_at(id).is_some()
            || self.windows[id.0].is_some()
            || self.is_joined_on_host[id.0]
    }

    fn stays_on_host(&self, ty: &Type) -> bool {
        ty.device_bytes() > self.largest
    }

    fn window(&self, graph: &Graph, id: NodeId) -> Option<(NodeId, Window)> {
        let node = &graph[id];
        let of = |operand: usize| self.windows[node.inputs[operand].0].clone();
        match &node.op {
            Op::Input { ty, .. } => self.stays_on_host(ty).then(|| (id, Window::at_origin(ty.shape.len()))),
            Op::Slice { starts, steps, .. } if steps.iter().all(|&step| step == 1) => {
                let (input, mut window) = of(0)?;
                window.starts.iter_mut().zip(starts).for_each(|(start, more)| *start += more);
                Some((input, window))
            }
            &Op::Chunk { axis } => {
                let (input, window) = of(1).filter(|(_, window)| window.advance.is_none())?;
                Some((input, Window { advance: Some((axis, node.ty.shape[axis])), ..window }))
            }
            _ => None,
        }
    }

    fn find_joins(&mut self, graph: &Graph) {
        // The readers that would need the node on the device.
        let mut readers = graph.use_counts();
        graph.outputs.iter().filter(|it| self.stays_on_host(&graph[it.node].ty)).for_each(|it| readers[it.node.0] -= 1);
        for (id, node) in graph.nodes().rev() {
            let joins = match node.op {
                Op::Concat { .. } => !node.is_known,
                // A window advances with one repeat only.
                Op::Collect { .. } => node.region.is_none(),
                _ => false,
            };
            // A slot has a layout of its own.
            let is_slot = |&part: &NodeId| graph.slot_at(part).is_some() || matches!(graph[part].op, Op::Update { .. });
            if joins && readers[id.0] == 0 && !node.inputs.iter().any(is_slot) {
                self.is_joined_on_host[id.0] = true;
                let region = graph.region_left_by(node).or(node.region);
                node.inputs.iter().filter(|&&part| graph[part].region == region).for_each(|part| readers[part.0] -= 1);
            }
        }
    }

    fn add_downloads(&mut self, graph: &Graph, download: Download) {
        let (node, mut window) = (&graph[download.part], download.window.clone());
        match node.op {
            Op::Concat { axis } if self.is_joined_on_host[download.part.0] => {
                for &part in &node.inputs {
                    self.add_downloads(graph, Download { part, window: window.clone(), ..download });
                    window.starts[axis] += graph[part].ty.shape[axis];
                }
            }
            Op::Collect { axis } if self.is_joined_on_host[download.part.0] => {
                let (part, region) = (node.inputs[1], graph.region_left_by(node));
                window.advance = Some((axis, graph[part].ty.shape[axis]));
                self.add_downloads(graph, Download { part, window, region, ..download });
            }
            _ => {
                self.is_handed_over[download.part.0] = true;
                self.downloads.push(download);
            }
        }
    }

    pub(super) fn inputs(&self, registry: &mut Registry<'_>) -> Vec<Port> {
        let key = |id: NodeId| if self.windows[id.0].is_some() { Key::HostInput(id) } else { Key::Value(id) };
        registry.graph.inputs.iter().map(|input| port(registry, input, key(input.node))).collect()
    }

    pub(super) fn outputs(&self, registry: &mut Registry<'_>) -> Vec<Port> {
        let graph = registry.graph;
        let key = |at, id| if self.stays_on_host(&graph[id].ty) { Key::HostOutput(at) } else { Key::Value(id) };
        graph.outputs.iter().enumerate().map(|(at, output)| port(registry, output, key(at, output.node))).collect()
    }

    pub(super) fn requirements(registry: &mut Registry<'_>) -> Vec<Port> {
        registry.graph.requirements.iter().map(|check| port(registry, check, Key::Value(check.node))).collect()
    }

    /// In order, each with the node that it must follow.
    pub(super) fn transfers(&self, registry: &mut Registry<'_>) -> Vec<(NodeId, Kernel)> {
        let (graph, mut is_read) = (registry.graph, self.is_handed_over.clone());
        let readers = graph.nodes().filter(|(id, _)| self.windows[id.0].is_none()).flat_map(|(_, node)| &node.inputs);
        readers.chain(graph.commits.iter().map(|commit| &commit.value)).for_each(|id| is_read[id.0] = true);

        let mut transfers = Vec::new();
        for (id, node) in graph.nodes().filter(|(id, _)| is_read[id.0]) {
            let Some((input, window)) = &self.windows[id.0] else { continue };
            let (source, part) = (registry.tensor(Key::HostInput(*input)), registry.tensor(Key::Value(id)));
            registry.tensors[part.0].name = registry.tensors[source.0].name.clone();
            registry.tensors[part.0].role = Role::Input;
            transfers.push((id, Kernel::transfer(source, part, window.clone(), node.region)));
        }
        for Download { part, output, window, region } in &self.downloads {
            let (source, whole) = (registry.tensor(Key::Value(*part)), registry.tensor(Key::HostOutput(*output)));
            transfers.push((*part, Kernel::transfer(source, whole, window.clone(), *region)));
        }
        transfers.sort_by_key(|transfer| transfer.0);
        transfers
    }
}

fn port(registry: &mut Registry<'_>, named: &Named, key: Key) -> Port {
    Port { name: named.name.clone(), tensor: registry.tensor(key), present: named.present.clone() }
}
