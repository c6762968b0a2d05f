//! Recurrent layers. The inputs' products are taken for all steps at once, and the rest is a repeat.

use tenure_core::{Scalar, Size};
use tenure_graph::Tensor;

use super::Operator;
use super::elementwise::{elu, hard_sigmoid};
use crate::node::{Node, Result};

pub(super) const OPERATORS: &[(&str, Operator)] = &[
    ("GRU", |node| recur(node, &["Sigmoid", "Tanh"], 1, gru)),
    ("LSTM", |node| recur(node, &["Sigmoid", "Tanh", "Tanh"], 2, lstm)),
    ("RNN", |node| {
        recur(node, &["Tanh"], 1, |cell, input, states| {
            Ok(vec![cell.activate(0, input + cell.recurrent(states[0], 0, 1))])
        })
    }),
];

/// From a step's input, already multiplied and with its bias, and the states before it: the states after it.
type CellRule = for<'t> fn(&Cell<'_, 't>, Tensor<'t>, &[Tensor<'t>]) -> Result<Vec<Tensor<'t>>>;

struct Activation<'t> {
    function: fn(Tensor<'t>, f32, f32) -> Tensor<'t>,
    alpha: f32,
    beta: f32,
}

impl<'t> Activation<'t> {
    fn of(&self, x: Tensor<'t>) -> Tensor<'t> {
        (self.function)(x, self.alpha, self.beta)
    }
}

/// One direction of a layer.
struct Cell<'a, 't> {
    node: &'a Node<'t>,
    direction: usize,
    width: usize,
    weight: Tensor<'t>,
    bias: Option<Tensor<'t>>,
    activations: &'a [Activation<'t>],
    clip: Option<f32>,
}

impl<'t> Cell<'_, 't> {
    fn gate(&self, x: Tensor<'t>, number: usize) -> Tensor<'t> {
        x.narrow(-1, number * self.width, self.width)
    }

    /// The state's share of `count` gates from `first` on.
    fn recurrent(&self, state: Tensor<'t>, first: usize, count: usize) -> Tensor<'t> {
        let gates = |x: Tensor<'t>| x.narrow(0, first * self.width, count * self.width);
        let product = state.matmul(gates(self.weight).transpose(0, 1));
        self.bias.map_or(product, |bias| product + gates(bias))
    }

    /// The outputs of all steps, and then the last states. A row keeps its states, and gives zeros, in the steps that are
    /// not within its sequence.
    fn run(
        &self,
        step: CellRule,
        inputs: Tensor<'t>,
        first: &[Tensor<'t>],
        is_within: Option<Tensor<'t>>,
    ) -> Result<Vec<Tensor<'t>>> {
        let (rows, mut fault) = (self.gate(inputs.at(0, 0), 0), None);
        let results = self.node.tracer.repeat(inputs.dim(0), |body| {
            let now = |all: Tensor<'t>| body.chunk(all, 0).reshape(Vec::from_iter(all.sizes().into_iter().skip(1)));
            let (input, is_within) = (now(inputs), is_within.map(now));
            let states = Vec::from_iter(first.iter().map(|state| body.carry(state.in_rows_of(rows.detach()))));
            let next = step(self, input, &states).map_err(|error| fault = Some(error));
            let next = next.unwrap_or(states.clone());
            let unless_ended = |new, other| is_within.map_or(new, |is_within| is_within.select(new, other));
            body.collect(unless_ended(next[0], next[0].full_like(0.0)).unsqueeze(0), 0);
            states.into_iter().zip(next).for_each(|(old, new)| body.update(old, unless_ended(new, old)));
        });
        fault.map_or(Ok(results), Err)
    }

    fn activate(&self, number: usize, x: Tensor<'t>) -> Tensor<'t> {
        self.activations[number].of(self.clip.map_or(x, |clip| x.clamp(-clip, clip)))
    }
}

fn gru<'t>(cell: &Cell<'_, 't>, input: Tensor<'t>, states: &[Tensor<'t>]) -> Result<Vec<Tensor<'t>>> {
    let (hidden, resets_after) = (states[0], cell.node.flag("linear_before_reset", false)?);
    let products = cell.recurrent(hidden, 0, if resets_after { 3 } else { 2 });
    let [update, reset] = [0, 1].map(|gate| cell.activate(0, cell.gate(input, gate) + cell.gate(products, gate)));
    let recalled = if resets_after { reset * cell.gate(products, 2) } else { cell.recurrent(reset * hidden, 2, 1) };
    Ok(vec![(1.0 - update) * cell.activate(1, cell.gate(input, 2) + recalled) + update * hidden])
}

fn lstm<'t>(cell: &Cell<'_, 't>, input: Tensor<'t>, states: &[Tensor<'t>]) -> Result<Vec<Tensor<'t>>> {
    let (sums, peepholes) =
        (input + cell.recurrent(states[0], 0, 4), cell.node.optional(7).map(|it| it.at(0, cell.direction)));
    let gate = |number, memory: Tensor<'t>| {
        let sum = cell.gate(sums, number);
        cell.activate(0, peepholes.map_or(sum, |peepholes| sum + cell.gate(peepholes, number) * memory))
    };
    let admitted = gate(0, states[1]);
    let kept = if cell.node.flag("input_forget", false)? { 1.0 - admitted } else { gate(2, states[1]) };
    let memory = kept * states[1] + admitted * cell.activate(1, cell.gate(sums, 3));
    Ok(vec![gate(1, memory) * cell.activations[2].of(memory), memory])
}

fn recur<'t>(node: &Node<'t>, defaults: &[&str], state_count: usize, step: CellRule) -> Result<Tensor<'t>> {
    // The weights say the one, and the outputs the other.
    node.ignore(&["hidden_size", "output_sequence"]);
    let (tracer, is_batch_first) = (node.tracer, node.flag("layout", false)?);
    let swapped = |x: Tensor<'t>| if is_batch_first { x.transpose(0, 1) } else { x };
    let (x, (weights, [_, gates, width])) = (swapped(node.sized::<3>(0)?.0), node.ranked(2)?);
    let reversals: &[bool] = match node.choice("direction", &["forward", "reverse", "bidirectional"])? {
        "forward" => &[false],
        "reverse" => &[true],
        _ => &[false, true],
    };
    let activations = activations(node, &defaults.repeat(reversals.len()))?;
    // A length that varies takes the steps of the greatest.
    let (length, steps) = (x.size(0), tracer.bounded(&x.size(0)));
    let ends = node.optional(4).map(|lengths| lengths.saturated_positions().unsqueeze(1).minimum(tracer.size(&length)));
    let ends = ends.or((!length.is_fixed()).then(|| tracer.size(&length)));
    let is_within = ends.map(|ends| tracer.iota(steps).reshape([steps, 1, 1]).less(ends));
    let x = x.pad_axis(0, 0, Size::from(steps) - &length);
    let zeros = tracer.scalar(x.dtype(), Scalar::Int(0)).broadcast_to(vec![x.size(1), width.into()]);
    let (mut sequences, mut finals) = (Vec::new(), vec![Vec::new(); state_count]);
    for (direction, &is_reversed) in reversals.iter().enumerate() {
        let bias = |half: usize| node.optional(3).map(|biases| biases.at(0, direction).narrow(0, half * gates, gates));
        let (weight, activations) = (weights.at(0, direction), &activations[direction * defaults.len()..]);
        let cell =
            Cell { node, direction, width, weight, bias: bias(1), activations, clip: node.optional_float("clip")? };
        let in_order = |x: Tensor<'t>| if is_reversed { x.slice(0, steps - 1, steps, -1) } else { x };
        let inputs = in_order(x).matmul(node.input(1)?.at(0, direction).transpose(0, 1));
        let inputs = bias(0).map_or(inputs, |bias| inputs + bias);
        let first_state = |at| node.optional(at).map_or(zeros, |given| swapped(given).at(0, direction));
        let states = Vec::from_iter((5..5 + state_count).map(first_state));
        let results = cell.run(step, inputs, &states, is_within.map(in_order))?;
        sequences.push(in_order(results[0]).narrow(0, 0, &length));
        finals.iter_mut().zip(&results[1..]).for_each(|(all, &state)| all.push(state));
    }
    node.also_give(finals.iter().map(|states| swapped(tracer.stack(states, 0))));
    let sequence = tracer.stack(&sequences, 1);
    Ok(if is_batch_first { sequence.permute([2, 0, 1, 3]) } else { sequence })
}

/// Each takes the next alpha and beta, if it has such parameters.
fn activations<'t>(node: &Node<'t>, defaults: &[&str]) -> Result<Vec<Activation<'t>>> {
    let names = node.texts("activations")?.unwrap_or(defaults.iter().map(|&name| name.into()).collect());
    if names.len() < defaults.len() {
        return Err(format!("it needs {} activations", defaults.len()).into());
    }
    let mut alphas = node.floats("activation_alpha")?.unwrap_or_default().into_iter();
    let mut betas = node.floats("activation_beta")?.unwrap_or_default().into_iter();
    let activation = |name: String| -> Result<Activation<'t>> {
        let (mut alpha, mut beta) =
            (|default| alphas.next().unwrap_or(default), |default| betas.next().unwrap_or(default));
        let with = |alpha, beta, function: fn(Tensor<'t>, f32, f32) -> Tensor<'t>| Activation { function, alpha, beta };
        Ok(match &*name.to_lowercase() {
            "relu" => with(0.0, 0.0, |x, _, _| x.relu()),
            "tanh" => with(0.0, 0.0, |x, _, _| x.tanh()),
            "sigmoid" => with(0.0, 0.0, |x, _, _| x.sigmoid()),
            "softsign" => with(0.0, 0.0, |x, _, _| x / (x.abs() + 1.0)),
            "softplus" => with(0.0, 0.0, |x, _, _| x.softplus()),
            "affine" => with(alpha(1.0), beta(0.0), |x, a, b| x * a + b),
            "scaledtanh" => with(alpha(1.0), beta(1.0), |x, a, b| (x * b).tanh() * a),
            "hardsigmoid" => with(alpha(0.2), beta(0.5), hard_sigmoid),
            "leakyrelu" => with(alpha(0.01), 0.0, |x, a, _| x.leaky_relu(a)),
            "thresholdedrelu" => with(alpha(1.0), 0.0, |x, a, _| x.greater(a).select(x, 0.0)),
            "elu" => with(alpha(1.0), 0.0, |x, a, _| elu(x, a)),
            _ => return Err(format!("the activation `{name}` is not supported").into()),
        })
    };
    names.into_iter().map(activation).collect()
}
