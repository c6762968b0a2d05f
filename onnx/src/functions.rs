//! Replaces each call of a model's own function by that function's nodes.

use std::collections::HashMap;

use tenure_core::limits::{MAX_NESTING, MAX_NODES};

use super::proto::{Attribute, Function, Graph, Node};

pub(super) fn inline(graph: &mut Graph, functions: &[Function]) -> Result<(), String> {
    let functions = functions.iter().map(|it| ([&*it.domain, &it.name, &it.overload], it)).collect();
    let mut inliner = Inliner { functions, made: 0 };
    inliner.count(&graph.nodes)?;
    graph.nodes = inliner.nodes(std::mem::take(&mut graph.nodes), 0)?;
    Ok(())
}

pub(super) fn too_deep() -> String {
    format!("its branches, loops and functions nest above the limit of {MAX_NESTING} levels; export it flatter")
}

pub(super) fn too_many() -> String {
    format!("written out, the model is above the limit of {MAX_NODES} nodes; run it or its loops in parts")
}

struct Inliner<'a> {
    functions: HashMap<[&'a str; 3], &'a Function>,
    /// How many nodes there have been, calls included.
    made: usize,
}

impl Inliner<'_> {
    fn count(&mut self, nodes: &[Node]) -> Result<(), String> {
        self.made += 1 + nodes.iter().map(|node| node.with_nested().len()).sum::<usize>();
        if self.made > MAX_NODES { Err(too_many()) } else { Ok(()) }
    }

    fn nodes(&mut self, nodes: Vec<Node>, depth: usize) -> Result<Vec<Node>, String> {
        if depth > MAX_NESTING {
            return Err(too_deep());
        }
        let mut inlined = Vec::new();
        for mut node in nodes {
            if let Some(function) = self.functions.get(&[&*node.domain, &node.op_type, &node.overload]) {
                let body = Call::new(function, &node, self.made).nodes();
                self.count(&body)?;
                inlined.extend(self.nodes(body, depth + 1)?);
                continue;
            }
            for graph in node.attributes.iter_mut().filter_map(|attribute| attribute.graph.as_mut()) {
                graph.nodes = self.nodes(std::mem::take(&mut graph.nodes), depth + 1)?;
            }
            inlined.push(node);
        }
        Ok(inlined)
    }
}

struct Call<'a> {
    function: &'a Function,
    caller: &'a Node,
    /// Makes the function's own names unique.
    prefix: String,
    arguments: HashMap<&'a str, &'a str>,
}

impl<'a> Call<'a> {
    fn new(function: &'a Function, caller: &'a Node, number: usize) -> Self {
        let given = caller.inputs.iter().map(String::as_str).chain(std::iter::repeat(""));
        let arguments = function.inputs.iter().map(String::as_str).zip(given).chain([("", "")]).collect();
        Self { function, caller, prefix: format!("{}#{number}/", function.name), arguments }
    }

    fn nodes(&self) -> Vec<Node> {
        let results = self.function.outputs.iter().zip(&self.caller.outputs).filter(|(_, outer)| !outer.is_empty());
        let returns = results.map(|(inner, outer)| Node {
            op_type: "Identity".into(),
            inputs: vec![self.name(inner)],
            outputs: vec![outer.clone()],
            ..Node::default()
        });
        self.function.nodes.iter().map(|node| self.node(node)).chain(returns).collect()
    }

    fn name(&self, name: &str) -> String {
        self.arguments.get(name).map_or_else(|| format!("{}{name}", self.prefix), |&argument| argument.into())
    }

    fn node(&self, node: &Node) -> Node {
        let names = |names: &[String]| names.iter().map(|name| self.name(name)).collect();
        let attributes = node.attributes.iter().filter_map(|attribute| self.attribute(attribute)).collect();
        Node { inputs: names(&node.inputs), outputs: names(&node.outputs), attributes, ..node.clone() }
    }

    /// None where it refers to an attribute that is not given.
    fn attribute(&self, attribute: &Attribute) -> Option<Attribute> {
        if !attribute.reference.is_empty() {
            let given = self
                .caller
                .attributes
                .iter()
                .chain(&self.function.defaults)
                .find(|it| it.name == attribute.reference)?;
            return Some(Attribute { name: attribute.name.clone(), ..given.clone() });
        }
        let mut attribute = attribute.clone();
        if let Some(Graph { nodes, initializers, inputs, outputs, .. }) = &mut attribute.graph {
            nodes.iter_mut().for_each(|node| *node = self.node(node));
            let names = inputs.iter_mut().chain(outputs).map(|value| &mut value.name);
            names.chain(initializers.iter_mut().map(|it| &mut it.name)).for_each(|name| *name = self.name(name));
        }
        Some(attribute)
    }
}
