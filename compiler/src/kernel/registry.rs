//! Gives each stored value its tensor, the first time that a kernel names it.

use std::collections::HashMap;

use tenure_core::plan::{Role, TensorId};
use tenure_core::{DType, Kind, Type};
use tenure_graph::ir::{Graph, Named, NodeId, Op};

use super::derivation::{Arrangement, Derivation};
use super::fused::{Home, Stored};
use super::layout::Layout;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Key {
    Value(NodeId),
    /// Known weights in a form other than their own.
    Arranged(Derivation),
    /// The value that a state slot is given.
    Committed(NodeId),
    /// The next value of a slot or carry, waiting for the readers of the present one.
    Pending(TensorId),
    /// An input that stays on the host.
    HostInput(NodeId),
    /// The output at this position, which the host puts together.
    HostOutput(usize),
}

pub(super) struct Registry<'a> {
    pub graph: &'a Graph,
    pub layouts: &'a [Layout],
    pub tensors: Vec<Stored>,
    ids: HashMap<Key, TensorId>,
    /// The first output that each node is.
    outputs: HashMap<NodeId, &'a Named>,
    /// The values that are computed straight into the slots that they are committed to.
    pub committed: HashMap<NodeId, NodeId>,
    /// The values that lie among another kernel's statistics: in which tensor, and from which element on.
    pub stacked: HashMap<NodeId, (TensorId, usize)>,
}

impl<'a> Registry<'a> {
    pub fn new(graph: &'a Graph, layouts: &'a [Layout]) -> Self {
        let outputs = graph.outputs.iter().rev().map(|output| (output.node, output)).collect();
        Self {
            graph,
            layouts,
            tensors: Vec::new(),
            ids: HashMap::new(),
            outputs,
            committed: HashMap::new(),
            stacked: HashMap::new(),
        }
    }

    /// A new tensor, for the kernels that compute the node.
    pub fn scratch(&mut self, id: NodeId, shape: Vec<usize>) -> TensorId {
        let like = self.value(id);
        let role = if like.role == Role::Gradient { Role::Gradient } else { Role::Activation };
        let plain = Stored::new(self.name(id), role, Type::new(DType::F32, shape), Home::Arena);
        self.tensors.push(Stored { region: like.region, is_scratch: true, ..plain });
        TensorId(self.tensors.len() - 1)
    }

    /// One new tensor for values of one shape, each row-major, one after another.
    pub fn stack(&mut self, values: &[NodeId]) -> TensorId {
        let (like, ty) = (self.value(values[0]), &self.graph[values[0]].ty);
        self.tensors.push(Stored { ty: Type::new(ty.dtype, [&[values.len()], &ty.shape[..]].concat()), ..like });
        let tensor = TensorId(self.tensors.len() - 1);
        self.stacked.extend(values.iter().enumerate().map(|(at, &id)| (id, (tensor, at * ty.elements()))));
        tensor
    }

    pub fn tensor(&mut self, key: Key) -> TensorId {
        let key = match key {
            Key::Value(id) => self.committed.get(&id).map_or(key, |&slot| Key::Committed(slot)),
            _ => key,
        };
        if let Some(&id) = self.ids.get(&key) {
            return id;
        }
        let tensor = self.describe(&key);
        self.tensors.push(tensor);
        let id = TensorId(self.tensors.len() - 1);
        self.ids.insert(key, id);
        id
    }

    fn describe(&mut self, key: &Key) -> Stored {
        match *key {
            Key::Value(id) => self.value(id),
            Key::Arranged(ref derivation) => self.weight(derivation.clone()),
            Key::Committed(slot) => Stored { home: Home::Replacing(self.tensor(Key::Value(slot))), ..self.value(slot) },
            Key::HostInput(id) => Stored { home: Home::Host, ..self.value(id) },
            Key::HostOutput(position) => {
                let Named { name, node, .. } = &self.graph.outputs[position];
                Stored::new(name.clone(), Role::Output, self.graph[*node].ty.clone(), Home::Host)
            }
            Key::Pending(next) => {
                let Stored { name, ty, .. } = &self.tensors[next.0];
                Stored::new(name.clone(), Role::Activation, ty.clone(), Home::Arena)
            }
        }
    }

    fn value(&mut self, id: NodeId) -> Stored {
        let (graph, derivation) =
            (self.graph, Derivation { node: id, arrangement: Arrangement::Plain(self.layouts[id.0]) });
        let node = &graph[id];
        let output = self.outputs.get(&id).copied();
        let name = output.map_or_else(|| self.name(id), |output| output.name.clone());
        let role = match output {
            _ if node.is_backward => Role::Gradient,
            Some(_) => Role::Output,
            None => Role::Activation,
        };
        let activation = Stored { region: node.region, ..Stored::new(name, role, node.ty.clone(), Home::Arena) };
        match node.op {
            _ if node.is_known => self.weight(derivation),
            Op::Input { .. } => Stored { name: self.name(id), role: Role::Input, ..activation },
            _ if graph.slot_at(id).is_some() => {
                let kind = graph.slot_at(id).map_or(Kind::Buffer, |slot| slot.kind);
                let role = match kind {
                    Kind::Training => Role::Optimizer,
                    Kind::Cache => Role::Cache,
                    Kind::Trainable | Kind::Buffer => Role::Weight,
                };
                Stored {
                    role,
                    home: Home::State(derivation),
                    encoding: kind.encoding_of_slot(node.ty.dtype),
                    ..activation
                }
            }
            Op::Carry { region, .. } => Stored { region: graph.regions[region.0].parent, ..activation },
            Op::Final => Stored { home: Home::Replacing(self.tensor(Key::Value(node.inputs[0]))), ..activation },
            _ => activation,
        }
    }

    fn weight(&self, derivation: Derivation) -> Stored {
        let source = &self.graph[derivation.node].ty;
        let ty = Type::new(source.dtype, derivation.arrangement.stored_shape(&source.shape));
        Stored::new(self.name_of_weight(derivation.node), Role::Weight, ty, Home::Weights(derivation))
    }

    /// One that is a parameter rearranged, scaled or cut keeps the name by which its user knows it.
    fn name_of_weight(&self, id: NodeId) -> String {
        let sources = self.graph.ancestors([id]).into_iter().filter_map(|it| self.graph.parameter_at(it));
        match Vec::from_iter(sources.filter(|it| it.ty.elements() >= self.graph[id].ty.elements()))[..] {
            [parameter] => parameter.name.clone(),
            _ => self.name(id),
        }
    }

    fn name(&self, id: NodeId) -> String {
        if let Some(parameter) = self.graph.parameter_at(id).or(self.graph.slot_at(id)) {
            return parameter.name.clone();
        }
        match self.graph[id].op {
            Op::Input { position, .. } => self.graph.inputs[position].name.clone(),
            _ if self.graph[id].layer.is_empty() => id.to_string(),
            _ => self.graph[id].layer.to_string(),
        }
    }
}
