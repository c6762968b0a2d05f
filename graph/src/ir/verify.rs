//! Every invariant of a graph, in one place.

use std::collections::HashSet;

use tenure_core::{DType, Type};

use super::infer::{is_known, result_region, result_type};
use super::{Graph, Named, NodeId, Op};

#[derive(Debug, thiserror::Error)]
#[error("invalid graph: {0}")]
pub struct InvalidGraph(pub String);

macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            return Err(format!($($message)*));
        }
    };
}

impl Graph {
    pub fn verify(&self) -> Result<(), InvalidGraph> {
        self.verify_nodes()
            .and_then(|()| self.verify_regions())
            .and_then(|()| self.verify_interface())
            .map_err(InvalidGraph)
    }

    fn verify_nodes(&self) -> Result<(), String> {
        for (id, node) in self.nodes() {
            ensure!(node.inputs.iter().all(|&input| input < id), "{id} reads a node that does not come before it");
            let ty = result_type(self, &node.op, &node.inputs, &self.assumptions.example)
                .map_err(|cause| format!("{id}: {cause}"))?;
            ensure!(ty == node.ty, "{id} is {ty}, but is marked {}", node.ty);
            ensure!(
                result_region(self, &node.op, &node.inputs)? == node.region,
                "{id} is marked with the wrong region"
            );
            ensure!(is_known(self, &node.op, &node.inputs) == node.is_known, "{id} is wrongly marked as known or not");
        }
        Ok(())
    }

    /// A body is complete before its first result is used, and each carry has exactly one next value.
    fn verify_regions(&self) -> Result<(), String> {
        let mut first_exit = vec![None; self.regions.len()];
        let mut open_carries = HashSet::new();
        for (id, node) in self.nodes() {
            let is_late = self.enclosing(node.region).any(|region| first_exit[region.0].is_some());
            ensure!(!is_late, "a tensor of a repeat's body is used outside that body, in {}", node.layer);
            if let Some(region) = self.region_left_by(node) {
                let exit = *first_exit[region.0].get_or_insert(id);
                ensure!(node.inputs.iter().all(|&input| input < exit), "{id} reads a result of its own region");
            }
            match node.op {
                Op::Carry { .. } => _ = open_carries.insert(id),
                Op::Final => ensure!(open_carries.remove(&node.inputs[0]), "{id} gives a carry a second next value"),
                _ => {}
            }
        }
        ensure!(open_carries.is_empty(), "a carry has no next value");
        Ok(())
    }

    fn verify_interface(&self) -> Result<(), String> {
        for id in self.roots() {
            ensure!(id.0 < self.nodes.len(), "{id} does not exist");
            ensure!(self[id].region.is_none(), "a tensor of a repeat's body is used outside that body");
        }
        let names = |list: &[Named]| list.iter().map(|named| named.name.clone()).collect();
        let parameters = self.parameters.iter().map(|parameter| parameter.name.clone()).collect();
        let lists: [(_, Vec<String>); 3] =
            [("inputs", names(&self.inputs)), ("outputs", names(&self.outputs)), ("parameters", parameters)];
        for (kind, names) in lists {
            let mut seen = HashSet::new();
            for name in names {
                ensure!(seen.insert(name.clone()), "two {kind} are named `{name}`");
            }
        }
        for Named { name, node, .. } in &self.requirements {
            ensure!(self[*node].ty == Type::new(DType::Bool, []), "the requirement `{name}` is not a bool scalar");
        }
        if !self.own_gradients.is_empty() {
            let needed = self.ancestors(self.roots());
            let mut stand_ins = self.own_gradients.iter().flat_map(|own| &own.results).map(|result| result.1);
            ensure!(
                stand_ins.all(|id| !needed.contains(&id)),
                "a function's own backward stores its gradient or indexes by it; let it only return gradients"
            );
        }
        let mut committed: HashSet<NodeId> = HashSet::new();
        for commit in &self.commits {
            let (slot, value) = (&self[commit.slot], &self[commit.value]);
            let name = &self.slot_at(commit.slot).ok_or("only a state slot can be given a new value")?.name;
            ensure!(slot.ty == value.ty, "the state slot `{name}` is {}, but its new value is {}", slot.ty, value.ty);
            ensure!(committed.insert(commit.slot), "the state slot `{name}` is given two new values");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Tracer;

    fn graph() -> Graph {
        let tracer = Tracer::new();
        tracer.output("y", tracer.input("x", [2]).exp().sqrt());
        tracer.finish().unwrap()
    }

    #[test]
    fn rejects_a_forward_reference() {
        let mut graph = graph();
        graph.nodes[1].inputs[0] = NodeId(2);
        assert!(graph.verify().unwrap_err().0.contains("does not come before"));
    }

    #[test]
    fn rejects_a_wrong_type() {
        let mut graph = graph();
        graph.nodes[2].ty.shape = vec![3];
        assert_eq!(graph.verify().unwrap_err().0, "%2 is f32[2], but is marked f32[3]");
    }
}
