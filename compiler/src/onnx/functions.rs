//! Replaces each call of a model's own function by that function's nodes.

use std::collections::HashMap;

use super::proto::{Attribute, Function, Graph, Node};

const DEEPEST: usize = 64;
const MOST_NODES: usize = 1_000_000;

pub(super) fn inline(graph: &mut Graph, functions: &[Function]) -> Result<(), String> {
    graph.nodes = Inliner { functions, made: 0 }.nodes(std::mem::take(&mut graph.nodes), 0)?;
    Ok(())
}

struct Inliner<'a> {
    functions: &'a [Function],
    /// How many nodes the calls have given.
    made: usize,
}

impl Inliner<'_> {
    fn nodes(&mut self, nodes: Vec<Node>, depth: usize) -> Result<Vec<Node>, String> {
        if depth > DEEPEST || self.made > MOST_NODES {
            return Err(format!("its functions nest deeper than {DEEPEST}, or give more than {MOST_NODES} nodes"));
        }
        let mut inlined = Vec::new();
        for mut node in nodes {
            let is_called =
                |it: &&Function| [&it.domain, &it.name, &it.overload] == [&node.domain, &node.op_type, &node.overload];
            if let Some(function) = self.functions.iter().find(is_called) {
                self.made += function.nodes.len() + function.outputs.len() + 1;
                inlined.extend(self.nodes(Call::new(function, &node, self.made).nodes(), depth + 1)?);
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
        if let Some(Graph { nodes, initializers, inputs, outputs }) = &mut attribute.graph {
            nodes.iter_mut().for_each(|node| *node = self.node(node));
            let names = inputs.iter_mut().chain(outputs).map(|value| &mut value.name);
            names.chain(initializers.iter_mut().map(|it| &mut it.name)).for_each(|name| *name = self.name(name));
        }
        Some(attribute)
    }
}
